"""Finding an engine's process, in a made-up /proc."""

import psutil
import pytest

from gateway.hardware.agent.processes import Process, behind

MIB = 2**20


@pytest.fixture
def proc(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    psutil.process_iter.cache_clear()
    yield
    psutil.process_iter.cache_clear()


@pytest.fixture
def start(tmp_path, proc):
    """Adds a process. Its open files are hidden, as another user's are, unless it is given a port."""
    (tmp_path / "net").mkdir()
    (tmp_path / "stat").write_text("btime 1\n")
    (tmp_path / "net/tcp").write_text("sl local_address rem_address st\n")

    def start(pid, command, parent=1, port=None, environment=""):
        folder = tmp_path / str(pid)
        folder.mkdir()
        (folder / "stat").write_text(f"{pid} (a) name) S {parent}" + " 0" * 48)
        (folder / "cmdline").write_text(command.replace(" ", "\0") + "\0")
        (folder / "environ").write_text(environment.replace(" ", "\0") + "\0")
        if port:
            (folder / "fd").mkdir()
            (folder / "fd/3").symlink_to(f"socket:[{port}1]")
            with (tmp_path / "net/tcp").open("a") as table:
                table.write(f"0: 00000000:{port:04X} 00000000:0000 0A 0:0 0:0 0 0 0 {port}1\n")

    return start


def test_the_listener_is_found_with_its_workers_and_without_its_secrets(start):
    start(10, "python -m server", port=8000, environment="HF_HOME=/hub HF_TOKEN=s3cret")
    start(11, "worker", parent=10, port=8000)
    start(12, "worker", parent=11)
    start(20, "vllm serve --port 8001", port=8001)

    process = behind(8000, "vllm")

    assert (process.family, process.environment) == ({10, 11, 12}, {"HF_HOME": "/hub"})


def test_another_users_engine_is_found_by_its_command_line(start):
    start(10, "/opt/llama-server -m a.gguf")
    start(20, "/opt/llama-server -m b.gguf --port 8081")
    start(30, "/usr/bin/ollama serve")
    start(31, "/usr/bin/ollama runner --port 40001", parent=30)
    start(40, "ollama run qwen")
    start(50, "python3 /venv/bin/vllm serve m --port=8002")

    asked = [(8080, "llama.cpp"), (8081, "llama.cpp"), (11434, "ollama"), (8002, "vllm")]
    assert [behind(*each).family for each in asked] == [{10}, {20}, {30, 31}, {50}]
    assert behind(8082, "llama.cpp") is behind(8080, "openai") is None

    start(60, "/usr/bin/ollama serve")
    assert behind(11434, "ollama") is None  # either could be the one


def test_without_proc_nothing_is_found(tmp_path, proc):
    tmp_path.rmdir()
    assert behind(8080, "llama.cpp") is None


@pytest.mark.parametrize(
    ("flags", "variables", "offloads"),
    [
        ("--n-cpu-moe 20", {}, True),
        ("-ncmoe 3 -c 8192", {}, True),
        ("--n_cpu_moe=3", {}, True),
        ("-c 8192 --cpu-moe", {}, True),
        (r"-ot \.ffn_.*_exps\.=CPU", {}, True),
        ("-ot exps=CPU", {}, True),
        ("-ot .ffn_(up|down)_exps.=CPU", {}, True),
        (r"--override-tensor ([2-9][0-9]).ffn_.*=CPU", {}, True),
        (r"--override-tensor=blk\.(1[0-9])\.ffn_(up|down|gate)_(ch|)exp=CPU", {}, True),
        (r"-ot blk\.[0-9]\.ffn.*=CUDA0 -ot ffn=CPU -ot attn=CUDA1", {}, True),
        ("-ot exps=CUDA_Host", {}, True),
        ("", {"LLAMA_ARG_OVERRIDE_TENSOR": "exps=CPU"}, True),
        ("-ot exps=CUDA0,.*=CPU", {}, False),
        ("-ot token_embd=CPU,shexp=CPU,(=CPU", {}, False),
        ("--override-tensor-draft exps=CPU", {}, False),
        ("", {"LLAMA_ARG_N_CPU_MOE": "12"}, True),
        ("", {"LLAMA_ARG_CPU_MOE": "1"}, True),
        ("--n-cpu-moe 0", {"LLAMA_ARG_N_CPU_MOE": "12"}, False),
        ("-ot exps=CUDA1,attn=CPU --n-cpu-moe-draft 4", {}, False),
        ("--n-cpu-moe 00", {}, False),
        ("", {"LLAMA_ARG_N_GPU_LAYERS": "12"}, True),
        ("-ngl -1", {"LLAMA_ARG_N_GPU_LAYERS": "12"}, False),
        ("--cpu-offload-gb 7.5", {}, True),
        ("--cpu-offload-gb=0", {}, False),
        ("--cpu-offload-gb 8 --cpu-offload-params visual experts.w2_weight --port 1", {}, True),
        ("--cpu-offload-params visual --served-model-name experts --cpu-offload-gb 8", {}, False),
    ],
)
def test_the_ways_to_offload_experts(flags, variables, offloads):
    assert Process(flags.split(), variables).offloads_experts(layers=40) is offloads


@pytest.mark.parametrize(
    ("flags", "variables"),
    [("--gpu-layers 0", {}), ("", {"LLAMA_ARG_N_GPU_LAYERS": "0"}), ("-ngl 99", {"LLAMA_ARG_DEVICE": "none"})],
)
def test_the_ways_to_run_on_the_cpu(flags, variables):
    assert Process(flags.split(), variables).on_cpu
    assert not Process([*flags.split(), "-ngl", "9", "-dev", "CUDA0"], variables).on_cpu


def test_a_card_that_holds_only_an_idle_context_is_not_the_engines():
    process = Process(family=frozenset({10, 11}))

    assert process.gpus({0: {10: 9000 * MIB}, 1: {11: 700 * MIB}, 2: {10: 300 * MIB}, 3: {99: 9000 * MIB}}) == [0, 1]
    assert process.gpus({0: {10: 400 * MIB}}) == [0]
    assert process.gpus({0: {10: None}, 1: {}}) == [0]
