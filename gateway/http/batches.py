"""/v1/batches, and /admin/jobs"""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from litestar import Response, Router, get, post
from litestar.params import FromPath, QueryParameter

from gateway.http.admin import json, read_json
from gateway.http.guards import AnyRequest, admin_key, gateway_of
from gateway.jobs.nouns import Page
from gateway.jobs.shapes import NewJob
from gateway.protocols import fields

if TYPE_CHECKING:
    from gateway.jobs.service import Jobs

After = Annotated[str | None, QueryParameter(pattern=r"^[A-Za-z0-9_-]{0,64}$")]


async def jobs_and_owner(request: AnyRequest) -> tuple["Jobs", str]:
    gateway = gateway_of(request)
    gateway.access.authenticate(request.headers)
    jobs = await gateway.jobs.for_client()
    held = await jobs.owners.held()
    name, _ = gateway.access.authenticate(request.headers)  # again, as a reload may have given its name away meanwhile
    return jobs, held[name]


@post("/", status_code=200)
async def create(request: AnyRequest) -> Response[bytes]:
    jobs, owner = await jobs_and_owner(request)
    return json(await jobs.create(owner, await read_json(request, partial(fields.read, kind=NewJob))))


@get("/")
async def batches(
    request: AnyRequest, after: After = None, limit: Annotated[int, QueryParameter(ge=1, le=100)] = 20
) -> Response[bytes]:
    jobs, owner = await jobs_and_owner(request)
    return json(await jobs.jobs(owner, Page(limit, after)))


@get("/{job_id:str}")
async def batch(request: AnyRequest, job_id: FromPath[str]) -> Response[bytes]:
    jobs, owner = await jobs_and_owner(request)
    return json(await jobs.job(owner, job_id))


@post("/{job_id:str}/cancel", status_code=200)
async def cancel(request: AnyRequest, job_id: FromPath[str]) -> Response[bytes]:
    jobs, owner = await jobs_and_owner(request)
    return json(await jobs.cancel(owner, job_id))


@get("/")
async def of_all_keys(request: AnyRequest) -> Response[bytes]:
    desk = gateway_of(request).jobs
    return json({"jobs": await (await desk.started()).of_all_keys() if desk.has_store else []})


@post("/{job_id:str}/cancel", status_code=200)
async def cancel_any(request: AnyRequest, job_id: FromPath[str]) -> Response[bytes]:
    return json(await (await gateway_of(request).jobs.started()).cancel(None, job_id))


router = Router("/v1/batches", route_handlers=[create, batches, batch, cancel])
admin_router = Router("/admin/jobs", route_handlers=[of_all_keys, cancel_any], guards=[admin_key])
