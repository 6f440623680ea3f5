"""The installer's own process: ``PREFIX DOWNLOADS SPEC...``. A failure goes to standard output."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import rattler


async def install(prefix: Path, downloads: Path, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "index", show_progress=True),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    # Rattler's bars show on a terminal only.
    megabytes = sum(record.size or 0 for record in records) / 1e6
    print(f"Fetching {len(records)} packages ({megabytes:.0f} MB)", file=sys.stderr)
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=True)


def main() -> None:
    prefix, downloads, *specs = sys.argv[1:]
    shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted install left
    status = 0
    try:
        asyncio.run(install(Path(prefix), Path(downloads), specs))
    except (Exception, KeyboardInterrupt) as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        status = 1
    # Rattler's threads may still be calling into Python, which is unsafe while it shuts down.
    os._exit(status)


if __name__ == "__main__":
    main()
