"""`ternkit backends --check`."""

import getpass
import json
import socket


def test_the_report(run):
    text = run("backends", "--check", "--backend", "cpu", "--threads", 1).out
    rows = {line.split("  ")[0]: line.split() for line in text.splitlines()}
    assert rows["threads"] == ["threads", "1"] and rows["model-bitnet"][1] == "yes"
    assert float(rows["matmul_q_i8, n=128"][3]) > 0 and rows["reference"][1] == "yes"
    assert not {getpass.getuser(), socket.gethostname()} & set(text.split())


def test_without_it_no_backend_is_chosen(run, refused):
    assert "--check" in refused("backends", "--backend", "cpu")
    assert isinstance(json.loads(run("backends", "--json").out), list)
