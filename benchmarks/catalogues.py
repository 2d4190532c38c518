"""How the cost of a catalogue grows with its size: its build, and a verified query beside DINOv2's class token.

python -m benchmarks.catalogues FOLDER CATALOGUE [--sizes 100 1000 10000]

Each picture is a collage of parts of CATALOGUE's, and each query a synthetic view of one. FOLDER keeps the pictures and
the indexes, so that a later call only times the queries.
"""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image

import kspd_retrieval as kr
from benchmarks.bare_index import kept
from benchmarks.measuring import interleaved, print_table, seconds
from benchmarks.one_picture import ClassToken
from kspd_retrieval._data import Stage, Synthetic, read_data, read_image

QUERIES = 24


def collages(folder: Path, catalogue: str, count: int) -> list[Path]:
    sources = [read_image(each.path).resize((280, 400)) for each in read_data(catalogue).samples]
    files = [folder / f"{number}.jpg" for number in range(count)]
    folder.mkdir(parents=True, exist_ok=True)
    for number, file in enumerate(files):
        if not file.exists():
            rng, picture = np.random.default_rng(number), Image.new("RGB", (400, 400), "white")
            for row, column in np.ndindex(3, 2):
                left, top = rng.integers(160), rng.integers(280)
                part = sources[rng.integers(len(sources))].crop((left, top, left + 120, top + 120))
                picture.paste(part, (80 + 120 * column, 20 + 120 * row))
            picture.save(file, quality=90)
    return files


def build(index: Path, files: list[Path]) -> tuple[float, float]:
    """Return the seconds, and the process's peak in GB."""
    taken = seconds(lambda: kr.Index.build(index, [(file, file.stem) for file in files]).close())
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_a_new_process(index: Path, files: list[Path]) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(build, index, files).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("catalogue")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000, 10_000])
    arguments = parser.parse_args()
    folder, sizes = arguments.folder, arguments.sizes
    files = collages(folder / "pictures", arguments.catalogue, max(sizes))
    builds = [kept(folder / f"{n}.npy", partial(in_a_new_process, folder / str(n), files[:n])) for n in sizes]

    stage, queries = Stage(tuple((file, file.stem) for file in files[:16])), []
    for file in files[50 : 50 + QUERIES]:
        queries.append(folder / f"query-{file.name}")
        Synthetic(file, file.stem, stage, 10_000 + len(queries)).draw(640).save(queries[-1], quality=90)
    token, indexes = ClassToken(), {str(n): kr.Index.open(folder / str(n)) for n in sizes}
    peers = {name: lambda index=index: [index.query(each) for each in queries] for name, index in indexes.items()}
    right = {
        name: np.mean([r.label == f.stem for r, f in zip(ask(), files[50:], strict=False)])
        for name, ask in peers.items()
    }
    times = interleaved(peers | {"token": lambda: [token([each]) for each in queries]}, 5, rest=0.2)

    rows = []
    for (name, index), (taken, peak) in zip(indexes.items(), builds, strict=True):
        query = f"{1000 * times[name] / QUERIES:.0f}", f"{times[name] / times['token']:.2f}"
        rows.append([name, f"{taken:.0f}", f"{peak:.1f}", index.info()["keypoints"], f"{right[name]:.0%}", *query])
    print_table(
        ["pictures", "build, s", "peak GB", "keypoints", "top-1", "query, ms", "ratio to the class token"], rows
    )


if __name__ == "__main__":
    main()
