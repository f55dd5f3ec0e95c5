"""The checks that stand between a faulty driver and a user: that of a first use, and `backends --check`."""

import json

import pytest

import ternkit
from support import VULKAN
from ternkit._plugins.backends import open_backend

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]
GENERATE = ["generate", "-p", "In the", "-n", "1"]


@pytest.fixture
def new_user(monkeypatch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: folder)
    return folder


@pytest.fixture
def break_shader(monkeypatch):
    """Calling it makes a shader's dispatches leave out their last workgroup or, if there is only one, that."""
    from ternkit_vulkan._plan import Plan

    real = Plan.run
    broken = []

    def run(self, name, grid, *work, **values):
        real(self, name, (grid[0] - (name.removesuffix("_dot") in broken), *grid[1:]), *work, **values)

    monkeypatch.setattr(Plan, "run", run)
    return lambda name: broken.__setitem__(slice(None), [name])


@pytest.mark.parametrize(
    ("shader", "reason"),
    [
        ("gemv_int8", "wrong sums"),
        ("attention_join", "a BitNet layer wrongly"),
        ("hadamard", "a rotated layer with a window wrongly"),
        ("delta_rule", "a delta net with experts wrongly"),
        ("group_picks", "a delta net with experts wrongly"),
    ],
)
def test_a_wrong_shader_is_found_on_first_use(shader, reason, new_user, break_shader, vulkan, run, refused):
    vulkan({"kind": "discrete"})
    break_shader(shader)
    assert f"computes {reason}" in refused(*GENERATE, "--backend", "vulkan")
    assert f"Not using {VULKAN['device']}" in run(*GENERATE).err


def test_a_pass_is_remembered_for_that_driver_and_kernel(new_user, break_shader, vulkan):
    from ternkit_vulkan import _first_use

    vulkan({"kind": "discrete"})
    open_backend("vulkan")
    _first_use._passed.clear()  # as in a new process
    break_shader("gemv_int8")
    open_backend("vulkan")
    other = next(name for name in VULKAN["kernels"] if name != VULKAN["kernel"])
    with pytest.raises(ternkit.TernkitError, match="wrong sums"):
        open_backend(f"vulkan:{other}")
    vulkan({"kind": "discrete", "driver": "updated"})
    with pytest.raises(ternkit.TernkitError, match="wrong sums"):
        open_backend("vulkan")


def test_the_report_names_what_failed(break_shader, run, monkeypatch):
    monkeypatch.setattr("ternkit._conformance.report._CASES", "exact-sums-t1_58 rescore")
    monkeypatch.setattr("ternkit._conformance.report._SIDE", 128)
    break_shader("rescore")
    outcome = run("backends", "--check", "--backend", "vulkan", "--json", status=1)
    found = json.loads(outcome.out)
    assert outcome.err.endswith("Error: backend vulkan failed: rescore\n")
    assert [check["passed"] for check in found["checks"]] == [True, False, True, True, True, True]
    assert "relative error" in found["checks"][1]["failure"] and found["backend"]["driver"] == VULKAN["driver"]


def test_saved_tiles_are_used_and_damage_is_named(new_user, refused):
    from ternkit_vulkan._gpus import gpus
    from ternkit_vulkan._kernels import Tiles, save_tiles

    save_tiles(next(gpu for gpu in gpus() if gpu.name == VULKAN["device"]), Tiles(attention_tokens=2))
    assert open_backend("vulkan").describe()["tiles"]["attention_tokens"] == 2
    (path,) = new_user.glob("*.json")
    path.write_text('{"attention_tokens": 3}')
    assert f"{path} is damaged" in refused(*GENERATE, "--backend", "vulkan")
