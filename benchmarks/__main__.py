import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.bench import ROOT, Bench

MEASURES = {
    "latency": "what a front adds to a call, with a real /tokenize (needs --vllm)",
    "seat": "end to end through a shim and a real vLLM (needs --vllm, and the shim's two files)",
    "throughput": "small requests a second on an instant backend, and what observing them costs",
    "fairness": "a quiet key's wait and the backend's use under a flood",
    "footprint": "memory idle and with a full queue, and the time to a first answer from the .pyz",
    "wide": "every route and command on small, usual and ten-times input",
    "soak": "mixed requests amid kills, key reloads, hang-ups and garbage; fails on a wrong reply",
}

parser = argparse.ArgumentParser(
    prog="python3 -m benchmarks",
    epilog="\n".join(f"{name:11} {about}" for name, about in MEASURES.items()),
    formatter_class=argparse.RawDescriptionHelpFormatter,
)
parser.add_argument("measure", choices=MEASURES)
parser.add_argument(
    "--against",
    metavar="FRONT",
    help="another front: a script that reads the FRONT_* variables or, for seat and throughput, "
    "the URL of a running one whose token is in BENCH_TOKEN",
)
parser.add_argument(
    "--vllm", metavar="URL", help="a running vLLM that serves the serve config's model"
)
parser.add_argument(
    "--shim-file", type=Path, default=ROOT / "shim_stub/renderer.py", metavar="FILE"
)
parser.add_argument(
    "--serve-config", type=Path, default=ROOT / "shim_stub/serve_config.json", metavar="FILE"
)
parser.add_argument(
    "--rounds", type=int, default=9, metavar="N", help="timings behind each median (default: 9)"
)
parser.add_argument(
    "--requests", type=int, default=100_000, metavar="N", help="for the soak (default: 100000)"
)
args = parser.parse_args()
if args.measure in ("latency", "seat") and not args.vllm:
    parser.error(f"{args.measure} needs --vllm URL")
with tempfile.TemporaryDirectory() as folder, Bench(args, Path(folder)) as bench:
    import_module(f"benchmarks.{args.measure}").run(bench)
