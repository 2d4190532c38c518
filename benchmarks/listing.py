"""Listing and checking 10,000 and 100,000 small JPEG files.

python -m benchmarks.listing
"""

import io
import tempfile
from pathlib import Path

from PIL import Image

from benchmarks.measuring import print_table, seconds
from kspd_retrieval._data import read_data
from kspd_retrieval._distributed import Processes
from kspd_retrieval._embedding import unreadable


def listing_time(count: int) -> float:
    Image.effect_noise((32, 32), 50).save(content := io.BytesIO(), "JPEG")
    with tempfile.TemporaryDirectory() as root:
        for number in range(count):
            (folder := Path(root, str(number // 20))).mkdir(exist_ok=True)
            (folder / f"{number}.jpg").write_bytes(content.getvalue())
        return seconds(lambda: unreadable(read_data(root).samples, Processes.single("cpu")))


if __name__ == "__main__":
    times = {count: listing_time(count) for count in (10_000, 100_000)}
    rows = ([f"{count:,}", f"{time:.1f}", f"{time / times[10_000]:.1f}"] for count, time in times.items())
    print_table(["files", "seconds", "ratio"], rows)
