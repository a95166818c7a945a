"""List the devices and the routes that they can run."""

import argparse
import json
from dataclasses import asdict

import foveal
from foveal.bench.table import Table
from foveal.cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def execute(options: argparse.Namespace) -> int:
    devices, routes = foveal.devices(), foveal.routes()
    if options.json:
        lists = {"devices": list(map(asdict, devices)), "routes": list(map(asdict, routes))}
        print(json.dumps({"format": "foveal-devices", "version": 1, **lists}, indent=1))
        return 0
    table = Table(
        "Routes",
        ["route", "evidence", "runs on", "summary"],
        note="Evidence says where the route has passed the conformance suite: on such hardware, "
        "on a software model (emulated) or nowhere (compiled). `foveal doctor` checks it here.",
    )
    for route in routes:
        hosts = ", ".join(device.device for device in devices if route.name in device.routes)
        table.add(route.name, route.evidence, hosts or "no device here", route.summary)
    console = terminal.console()
    devices_table().show(console)
    table.show(console)
    return 0


def devices_table() -> Table:
    table = Table("Devices", ["device", "name", "threads>"])
    for device in foveal.devices():
        threads = str(foveal.num_threads()) if device.device == "cpu" else ""
        table.add(device.device, device.name, threads)
    return table
