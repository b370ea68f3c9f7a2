"""Imports point one way, and at nothing but the standard library."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

from rig import ROOT

LAYERS = (
    *("__init__", "errors", "record", "config", "web", "wire", "observe", "access", "admission"),
    *("backend", "scheduling", "relay", "app", "client", "cli", "__main__"),
)
LEVEL = {part: level for level, part in enumerate(LAYERS)}


def imports(package):
    """(file, dotted name) for every import, also inside a function or for typing alone."""
    for path in (ROOT / package).rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                prefix = (
                    f"{node.module if not node.level else package}."
                    if isinstance(node, ast.ImportFrom)
                    else ""
                )
                yield from (
                    (path.relative_to(ROOT / package), prefix + alias.name) for alias in node.names
                )


def test_nothing_but_the_standard_library_and_only_the_demo_knows_the_stub():
    outside = {
        (package, str(path), top)
        for package in ("seatgate", "shim_stub")
        for path, name in imports(package)
        if (top := name.partition(".")[0]) not in {*sys.stdlib_module_names, "compression", package}
    }
    assert outside == {("seatgate", "cli/demo.py", "shim_stub")}


def test_each_part_imports_only_from_layers_below_it():
    edges = {
        (path.parts[0].removesuffix(".py"), name.split(".")[1].replace("__version__", "__init__"))
        for path, name in imports("seatgate")
        if name.startswith("seatgate.")
    }
    assert ("app", "admission") in edges
    assert [
        (user, used) for user, used in edges if user != used and LEVEL[used] >= LEVEL[user]
    ] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = defaultdict(set)
    for path, name in imports("seatgate"):
        module = ".".join(["seatgate", *path.with_suffix("").parts]).removesuffix(".__init__")
        is_module = (ROOT / name.replace(".", "/")).with_suffix(".py").exists()
        graph[module].add(name if is_module else name.rpartition(".")[0])
    assert "seatgate.app.pipeline" in graph["seatgate.app.routes"]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle


def test_importing_opens_no_socket_and_starts_no_thread():
    program = """
import importlib, pkgutil, sys, threading
sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
for module in pkgutil.walk_packages(["seatgate"], "seatgate."):
    importlib.import_module(module.name)
print(threading.active_count())
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True) == "1\n"
