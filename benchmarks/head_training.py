"""An epoch of head training with ResNet-18, from cached descriptors and from the images.

python -m benchmarks.head_training DATA
"""

import argparse

from benchmarks.measuring import print_table, seconds
from benchmarks.runs import job_of

SETTINGS = {"model.backbone": "resnet18", "data.image_size": 224, "data.augment": "none", "train.epochs": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    settings = SETTINGS | {"data.root": parser.parse_args().data, "train.head_epochs": 1}
    cached, uncached = (job_of("paper", settings | {"train.cache": cache}) for cache in (True, False))
    start, epoch = cached.phases()
    times = {"filling the cache, once": seconds(lambda: cached.run_phases([start]))}
    times["a cached epoch"] = seconds(lambda: cached.run_phases([epoch]))
    times["an uncached epoch"] = seconds(lambda: uncached.run_phases(uncached.phases()[1:]))
    rows = ([name, f"{time:.1f}", f"{time / times['a cached epoch']:.1f}"] for name, time in times.items())
    print_table(["head training", "seconds", "ratio"], rows)


if __name__ == "__main__":
    main()
