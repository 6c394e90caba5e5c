"""Install conda-forge packages into a directory, without conda or root: `python conda_forge.py PREFIX SPEC...`."""

import asyncio
import os
import sys


async def install_packages(prefix: str, specs: list[str]) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)


if __name__ == "__main__":
    try:
        asyncio.run(install_packages(sys.argv[1], sys.argv[2:]))
    except Exception as error:  # rattler's errors share no base class
        sys.exit(f"error: could not install {', '.join(sys.argv[2:])} from conda-forge: {error}")
    os._exit(0)  # rattler's threads can abort a normal interpreter shutdown
