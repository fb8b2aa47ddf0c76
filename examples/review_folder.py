"""Asks the same questions of each document in a folder, and writes a table of the answers.

    export OPENAI_BASE_URL=http://localhost:8400/v1 OPENAI_API_KEY=unused
    python review_folder.py contracts/ questions.txt review.csv --model qwen3:4b

Documents are the folder's .txt and .md files, and questions.txt has a question on each line, all in UTF-8.
It needs `pip install openai`. If it is stopped, the job goes on, and --job ID comes back to it.
"""

import argparse
import csv
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile
from uuid import NAMESPACE_URL, uuid5

from openai import OpenAI, OpenAIError

ENDPOINT = "/v1/chat/completions"
INSTRUCTIONS = "Answer the question briefly, from the document alone. If the document does not say, say so."


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8. Save it as that.")


def submit(client: OpenAI, model: str, documents: list[Path], questions: list[str]) -> str:
    with TemporaryFile() as file:
        for document in documents:
            text = read(document)
            for question in questions:
                # The question comes last, so that an engine reads each document only once.
                prompt = f"{INSTRUCTIONS}\n\n<document>\n{text}\n</document>\n\n{question}"
                body = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": 1000}
                line = {"custom_id": cell_id(document, question), "method": "POST", "url": ENDPOINT, "body": body}
                file.write(json.dumps(line).encode() + b"\n")
        file.seek(0)
        upload = client.files.create(file=("review.jsonl", file), purpose="batch")
    return client.batches.create(input_file_id=upload.id, endpoint=ENDPOINT, completion_window="24h").id


def cell_id(document: Path, question: str) -> str:
    """From names and not positions, so that no answer lands in another cell if the folder changes meanwhile."""
    return uuid5(NAMESPACE_URL, json.dumps([document.name, question])).hex


def collect(client: OpenAI, job_id: str) -> tuple[dict[str, str], dict[str, str]]:
    """Waits for the job, and gives its answers and its errors, each by the cell's id."""
    while (job := client.batches.retrieve(job_id)).status not in ("completed", "failed", "expired", "cancelled"):
        time.sleep(1)
    if job.status == "failed":
        sys.exit(f"The job was refused: {job.errors.data[0].message}")
    answers, errors = {}, {}
    for file_id in filter(None, (job.output_file_id, job.error_file_id)):
        for result in map(json.loads, client.files.content(file_id).content.splitlines()):
            if error := result["error"] or result["response"]["body"].get("error"):
                errors[result["custom_id"]] = error["message"]
            else:
                choice = result["response"]["body"]["choices"][0]
                cut = " [CUT SHORT]" if choice["finish_reason"] == "length" else ""
                answers[result["custom_id"]] = ((choice["message"].get("content") or "") + cut).strip()
    return answers, errors


def as_text(cell: str) -> str:
    """A document can make a model write a formula. An apostrophe keeps a spreadsheet from running it."""
    return cell if not cell or cell[0].isalnum() else f"'{cell}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("folder", "questions", "table"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--job", metavar="ID", help="come back to a job, and submit nothing")
    options = parser.parse_args()

    paths = sorted(path for path in options.folder.iterdir() if path.resolve() != options.questions.resolve())
    documents = [path for path in paths if path.suffix.lower() in (".txt", ".md") and path.is_file()]
    if others := [path.name for path in sorted(set(paths) - set(documents))]:
        print(f"Left out, as they are not .txt or .md files: {others}", file=sys.stderr)
    questions = list(dict.fromkeys(filter(None, map(str.strip, read(options.questions).splitlines()))))
    if not (documents and questions):
        sys.exit("There must be at least one .txt or .md document, and one question.")
    if options.table.exists():
        sys.exit(f"{options.table} exists. Name another file.")

    client = OpenAI()
    job_id = options.job or submit(client, options.model, documents, questions)
    print(f"Reviewing {len(documents)} documents. To come back later, add --job {job_id}", flush=True)
    # About five minutes of retries, which is enough for the gateway to restart.
    answers, errors = collect(client.with_options(max_retries=40), job_id)

    unanswered = 0
    with options.table.open("x", encoding="utf-8-sig", errors="replace", newline="") as file:  # Excel needs the BOM
        table = csv.writer(file, quoting=csv.QUOTE_ALL)
        table.writerow(map(as_text, ["Document", *questions]))
        for document in documents:
            ids = [cell_id(document, question) for question in questions]
            cells = [answers.get(each, f"NO ANSWER: {errors.get(each, 'It was not run.')}") for each in ids]
            table.writerow(map(as_text, [document.name, *cells]))
            unanswered += sum(each not in answers for each in ids)
    print(f"Wrote {options.table}.")
    if unanswered:
        sys.exit(f"Cells marked NO ANSWER: {unanswered}.")


if __name__ == "__main__":
    try:
        main()
    except (OSError, OpenAIError) as error:
        sys.exit(str(error))
