import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deviceapi.wire.device_v1alpha1 import Hardware
from deviceapi_fake._profiles import load_profile
from deviceapi_server.node.model.devices import KnownGpu
from deviceapi_server.plugin.topology import Topology

LEVELS = ["", "Board", "Switch", "Switches", "HostBridge", "NumaNode", "System"]


def topology(count, link, switched=()):
    gpus = [KnownGpu(str(index), Hardware(nvswitch_links=18 * (index in switched)), True) for index in range(count)]
    for a, b in itertools.permutations(range(count), 2):
        pcie, nvlinks = link(min(a, b), max(a, b))
        gpus[a].hardware.links.add(peer_uuid=str(b), pcie=pcie, nvlinks=nvlinks)
    return Topology(gpus)


def choose(topology, available, size, required=()):
    return sorted(map(int, topology.choose(list(map(str, available)), list(map(str, required)), size)))


@given(st.integers(1, 16), st.randoms(use_true_random=True), st.integers(-1, 17))
def test_any_request_on_any_node_gets_a_valid_set_or_none(count, dice, size):
    node = topology(count, lambda *_: (dice.choice(LEVELS), dice.choice([0, 0, 1, 2, 12])))
    available = dice.sample(range(count), dice.choice([count, dice.randint(0, count)]))
    required = dice.sample(available, dice.randint(0, min(len(available), 3)))
    chosen = choose(node, available, size, required)
    if size < 1 or not len(required) <= size <= len(available):
        assert chosen == []
    else:
        assert len(set(chosen)) == len(chosen) == size
        assert set(required) <= set(chosen) <= set(available)
    assert choose(node, available[::-1], size, required) == chosen


def test_leftovers_that_are_better_linked_than_the_chosen_set_are_no_problem():
    node = topology(5, lambda a, b: ("HostBridge" if (a < 2) == (b < 2) else "System", 2 * (b == 1)))
    assert choose(node, range(5), 3) == [2, 3, 4]


def test_gpus_on_an_nvswitch_are_kept_together():
    assert choose(topology(4, lambda *_: ("System", 0), switched=(1, 3)), range(4), 2) == [1, 3]


def test_a_single_gpu_is_taken_where_it_breaks_up_the_least():
    assert choose(topology(3, lambda a, b: ("System", 4 * (b == 1))), range(3), 1) == [2]


@pytest.mark.parametrize("size", [2, 4, 8])
def test_the_search_on_16_gpus_finds_scattered_islands(size):
    islands = 16 // size
    node = topology(16, lambda a, b: ("System", 4 * ((a - b) % islands == 0)))
    assert choose(node, range(16), size, [5]) == list(range(5 % islands, 16, islands))


def test_four_of_a_cube_mesh_are_fully_linked():
    gpus = load_profile("cube-mesh", None, "node").gpus
    chosen = Topology([KnownGpu(uuid, hardware, True) for uuid, hardware in gpus.items()]).choose(list(gpus), [], 4)
    assert all(link.nvlinks for uuid in chosen for link in gpus[uuid].links if link.peer_uuid in chosen)
