"""Prints the rows of docs/guide/features.md for the back ends in this build."""

from itertools import groupby

import foveal


def rows() -> list[str]:
    routes = foveal.routes()
    features = dict.fromkeys(feature for route in routes for feature in route.features)

    def row(label: str, served: set[str]) -> str:
        lacking = ", ".join(feature for feature in features if feature not in served)
        return f"| {label} | {lacking or '-'} |"

    lines = []
    for backend, group in groupby(routes, lambda route: route.name.partition(".")[0]):
        served = {f"`{route.name}`": set(route.features) for route in group}
        lines.append(row(f"**{backend}**", set().union(*served.values())))
        lines += [row(*route) for route in served.items()]
    return lines


if __name__ == "__main__":
    print("\n".join(rows()))
