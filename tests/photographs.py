"""Small labelled images, and the recipe settings that train on them in a second."""

import numpy as np
from PIL import Image

TINY = {
    "model.backbone": "test_resnet",
    "model.pretrained": False,
    "model.embed_dim": 16,
    "data.image_size": 64,
    "train.head_epochs": 2,
    "train.epochs": 2,
    "train.batch_size": 8,
    "train.lr": 1e-4,
    "train.precision": "fp32",
}
# For the pool kspd, whose matrices are most of a tiny run's work.
TINY_KSPD = TINY | {"model.pool_options.reduce_to": 16}


def picture(number, seed):
    """Noisy stripes, whose colour and direction tell the class."""
    rng, colour = np.random.default_rng([number, seed]), np.random.default_rng(number).uniform(0.1, 1, 3)
    y, x = np.mgrid[:72, :80]
    stripes = np.sin((x * np.cos(number) + y * np.sin(number)) / 2 + rng.uniform(0, 6))
    pixels = (128 + 100 * stripes[..., None]) * colour + rng.normal(0, 12, (72, 80, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_picture(path, number, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture(number, seed).save(path)
    return path


def write_classes(root, classes, each, seed=0):
    for number in range(classes):
        for i in range(each):
            write_picture(root / f"class{number}" / f"{i}.jpg", number, 1000 * seed + i)
    return root


def lookalike(number, seed):
    """Stripes whose direction and width tell the class, on a colour that means nothing."""
    rng = np.random.default_rng([number, seed, 1])
    stripes = np.sin(np.mgrid[:64, :64][number % 2] * (1.6, 0.5)[number // 2] + rng.uniform(0, 6))
    pixels = rng.uniform(103, 153, 3) + 40 * stripes[..., None]
    return Image.fromarray((pixels + rng.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8))


def write_lookalikes(root, each, seed=0):
    """Four classes that a model must learn: with random weights it sorts them mostly by colour."""
    for number in range(4):
        (root / f"class{number}").mkdir(parents=True)
        for i in range(each):
            lookalike(number, 1000 * seed + i).save(root / f"class{number}" / f"{i}.png")


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def shot(number, place, seed):
    """The class's stripes in the middle of a background, whose colour tells only the place."""
    rng = np.random.default_rng([number, place, seed, 2])
    pixels = np.random.default_rng([place, 3]).uniform(30, 225, 3) + rng.normal(0, 12, (64, 64, 3))
    pixels[16:48, 16:48] = np.asarray(lookalike(number % 4, 1000 * place + seed))[:32, :32]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_bursts(root, classes=4, places=3, shots=4, first_place=0, seed=0):
    """Each class is shot in places of its own. A file is named PLACE-SHOT.png."""
    for number in range(classes):
        (root / f"class{number}").mkdir(parents=True, exist_ok=True)
        for place in range(first_place + number * places, first_place + (number + 1) * places):
            for i in range(shots):
                shot(number, place, 100 * seed + i).save(root / f"class{number}" / f"{place}-{i}.png")
    return root


SHELF = {"data.image_size": 96, "train.epochs": 0, "train.precision": "fp32"}


def write_shelves(root, classes=6, shelves=10, seed=0):
    """A small product in the middle of eight others, which are drawn at random for each photograph."""
    for number in range(classes):
        (root / f"class{number}").mkdir(parents=True)
        for i in range(shelves):
            rng = np.random.default_rng([number, i, seed, 4])
            products = np.insert(rng.integers(classes, size=8), 4, number)
            tiles = [np.asarray(picture(product, int(rng.integers(2**31))))[:32, :32] for product in products]
            shelf = np.concatenate([np.concatenate(tiles[row : row + 3], 1) for row in (0, 3, 6)])
            Image.fromarray(shelf).save(root / f"class{number}" / f"{i}.png")
    return root
