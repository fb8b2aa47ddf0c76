"""Reading `nvidia-smi topo -m`, and NVLink groups."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.hardware import smi
from gateway.hardware.links import groups

LEGEND = """
Legend:

  X    = Self
  SYS  = Connection traversing PCIe as well as the SMP interconnect between NUMA nodes
  NV#  = Connection traversing a bonded set of # NVLinks

NIC Legend:

  NIC0: mlx5_0
"""
PEER_TO_PEER = "$ nvidia-smi topo -p2p r\n\tGPU0\tGPU1\n GPU0\tX\tOK\n GPU1\tOK\tX\n"
CUBE_MESH = [[0, 1, 2, 3], [4, 5, 6, 7], [0, 4], [1, 5], [2, 6], [3, 7]]


def matrix(count, boards=(), affinity="0-23\t0\t\tN/A"):
    """The text for these GPUs and one NIC."""

    def cell(a, b):
        return " X " if a == b else "NV2" if any(a in board and b in board for board in boards) else "SYS"

    names = [f"GPU{index}" for index in range(count)]
    rows = [["", *names, "NIC0", "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"]]
    rows += [[names[a], *(cell(a, b) for b in range(count)), "PIX", affinity] for a in range(count)]
    rows += [["NIC0", *["PIX"] * count, " X ", "", ""]]
    return "".join("\t".join(row) + "\n" for row in rows)


def underlined(text, escape):
    return text.replace("\tGPU0", f"\t{escape}[4mGPU0", 1).replace("NUMA ID", f"NUMA ID{escape}[0m")


PASTED = {
    "as saved": lambda text: text,
    "prompt and legend": lambda text: f"me@rig:~$ nvidia-smi topo -m\n{text}{LEGEND}me@rig:~$ ",
    "another table after": lambda text: text + LEGEND + PEER_TO_PEER,
    "another table before": lambda text: PEER_TO_PEER + text,
    "notes after": lambda text: text + "GPU1 is the one that runs hot\nGPU0 is fine\nGPU 0: Tesla V100\n",
    "spaces": lambda text: text.expandtabs(),
    "no-break spaces": lambda text: text.expandtabs().replace(" ", "\xa0"),
    "trimmed": lambda text: " ".join(text.replace("\t", " ").split(" ")).strip(),
    "CRLF": lambda text: (text + LEGEND).replace("\n", "\r\n"),
    "underlined": lambda text: underlined(text, "\x1b"),
    "escape lost": lambda text: underlined(text, ""),
    "quoted": lambda text: "```\n" + "".join(f"> {line}\n\n" for line in text.splitlines()) + "```",
}


@pytest.mark.parametrize("paste", PASTED.values(), ids=PASTED)
@pytest.mark.parametrize(
    ("count", "boards"),
    [(1, []), (5, []), (4, [[0, 2], [1, 3]]), (8, CUBE_MESH), (12, [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]])],
)
def test_a_matrix_gives_its_groups(paste, count, boards):
    host = smi.parse(paste(matrix(count, boards)))

    assert (list(host.inventory), host.nvlink) == (list(range(count)), boards)


def test_blank_affinity_cells_shift_nothing():
    assert smi.parse(matrix(2, [[0, 1]], affinity="\t\t\tN/A").expandtabs()).nvlink == [[0, 1]]


def test_the_list_of_cards_in_the_same_text_names_them():
    host = smi.parse("GPU 0: NVIDIA GeForce RTX 3090 (UUID: GPU-5e-0a)\n" + matrix(2))

    assert [(gpu.name, gpu.uuid) for gpu in host.inventory.values()] == [
        ("NVIDIA GeForce RTX 3090", "GPU-5e-0a"),
        ("", None),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "header"),
        ("|   0  Tesla V100-SXM2-32GB   On  | 00000000:06:00.0 Off |", "header"),
        (matrix(4).partition("\n")[2], "header"),
        (matrix(4).partition("\nGPU3")[0], "GPU3 is missing"),
        (matrix(4).partition("\t X \tPIX")[0], "row of GPU3"),
        (matrix(2) * 2, "one machine"),
        (matrix(2, [[0, 1]]).replace("NV2", "SYS", 1), "row GPU0, column GPU1"),
        (matrix(2).replace(" X ", "SYS", 1), "row GPU0, column GPU0"),
        ("\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX\n", "row of GPU0"),  # topo -p2p
    ],
)
def test_other_text_is_refused_with_the_reason(text, words):
    with pytest.raises(smi.NotAMatrix, match=words):
        smi.parse(text)


@given(st.sets(st.sampled_from(list(combinations(range(7), 2)))))
def test_groups_are_exactly_the_maximal_cliques(links):
    subsets = (group for size in range(2, 8) for group in combinations(range(7), size))
    cliques = [set(group) for group in subsets if links.issuperset(combinations(group, 2))]
    peers = {a: {b for b in range(7) if (a, b) in links or (b, a) in links} for a in range(7)}

    assert sorted(groups(peers)) == sorted(sorted(one) for one in cliques if not any(one < other for other in cliques))


def test_a_switch_makes_one_group_and_a_one_sided_link_none():
    assert groups({gpu: set(range(72)) for gpu in range(72)}) == [list(range(72))]
    assert groups({0: {1}, 1: set()}) == []
