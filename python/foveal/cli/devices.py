"""List the devices and the routes that they can run."""

import argparse
import json
from dataclasses import asdict
from typing import Any

import foveal
from foveal.bench.table import Table
from foveal.cli import shared, terminal

_GPUS = ("cuda", "hip", "metal", "webgpu")
_NOTE = (
    "Evidence says where a route has passed the conformance suite: on such hardware, on a software "
    "model (emulated) or nowhere (compiled). `foveal doctor` checks it on your own devices."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def execute(options: argparse.Namespace) -> int:
    devices = foveal.devices()
    routes = [_described(route, devices) for route in foveal.routes()]
    present = shared.present_backends()
    missing = {name: shared.why_no_device(name) for name in _GPUS if name not in present}
    if options.json:
        lists = {"devices": list(map(asdict, devices)), "routes": routes, "missing": missing}
        print(json.dumps({"format": "foveal-devices", "version": 1, **lists}, indent=1))
        return 0
    console = terminal.console()
    table = Table("Devices", ["device", "name", "threads>"])
    for device in devices:
        threads = str(foveal.num_threads()) if device.device == "cpu" else ""
        table.add(device.device, device.name, threads)
    table.show(console)
    table = Table(
        "Back ends without a device", ["back end", "why"], list(map(list, missing.items()))
    )
    table.show(console)
    table = Table("Routes", ["route", "evidence", "runs on", "passed on", "summary"], note=_NOTE)
    for route in routes:
        hosts = [", ".join(route["runs_on"]) or "none here", ", ".join(route["passed_on"])]
        table.add(route["name"], route["evidence"], *hosts, route["summary"])
    table.show(console)
    return 0


def _described(route: foveal.RouteInfo, devices: list[foveal.DeviceInfo]) -> dict[str, Any]:
    hosts = [device.device for device in devices if route.name in device.routes]
    passed_on = [host for host in hosts if foveal.has_passed(route.name, host)]
    return asdict(route) | {"runs_on": hosts, "passed_on": passed_on}
