"""Datasets in Python, with the real libraries."""

import datasets
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import kspd_retrieval as kr
from kspd_retrieval._data import read_data
from tests.photographs import TINY_KSPD

NORMALISED = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])


class Own(torch.utils.data.Dataset):
    def __init__(self, folder, transform=None):
        self.inner = ImageFolder(folder, transform)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, i):
        image, number = self.inner[i]
        return image, self.inner.classes[number]


def hugging_face(folder):
    plain = ImageFolder(folder)
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=plain.classes)})
    return datasets.Dataset.from_dict(
        {"img": [plain[i][0] for i in range(len(plain))], "kind": plain.targets}, features
    )


def tensors(folder):
    images, targets = zip(*ImageFolder(folder, transforms.ToTensor()), strict=True)
    dataset = TensorDataset(torch.stack(images), torch.tensor(targets))
    dataset.classes = ImageFolder(folder).classes
    return dataset


KINDS = {
    "ImageFolder": lambda folder: ImageFolder(folder, NORMALISED),
    "Subset": lambda folder: Subset(Subset(whole := ImageFolder(folder), range(len(whole))), torch.arange(len(whole))),
    "a Dataset": Own,
    "tensors": tensors,
    "Hugging Face": hugging_face,
    "a list of files": lambda folder: [(file, file.parent.name) for file in sorted(folder.rglob("*.png"))],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_dataset_measures_as_its_folder_does(kind, lookalikes, model_folder):
    expected = kr.evaluate(model_folder, lookalikes)
    assert 0 < expected["recall@1"] < 1
    train, test = (KINDS[kind](lookalikes / split) for split in ("train", "test"))
    assert kr.evaluate(model_folder, {"train": train, "test": test}) == pytest.approx(expected)
    assert kr.evaluate(model_folder, test, train) == pytest.approx(expected)
    assert read_data(test).classes == ["class0", "class1", "class2", "class3"]


def test_a_dataset_trains_as_its_folder_does_resumes_and_is_indexed(lookalikes, tmp_path):
    splits = datasets.DatasetDict({split: hugging_face(lookalikes / split) for split in ("train", "test")})
    expected = kr.train("cpu", TINY_KSPD, out=tmp_path / "folder", data=lookalikes)
    assert kr.train("cpu", TINY_KSPD, out=tmp_path / "run", data=splits) == pytest.approx(expected)
    assert kr.train("cpu", TINY_KSPD, out=tmp_path / "run", data=splits, resume=True) == pytest.approx(expected)
    index = kr.Index.build(tmp_path / "index", splits["train"], tmp_path / "run")
    assert index.add(splits["train"]).added == 0
    assert index.evaluate(splits["test"])["top1"] > 0.8
    assert kr.fit_head(kr.load_model(tmp_path / "run"), splits).classes == read_data(lookalikes).classes


def test_what_cannot_be_read_is_explained(lookalikes):
    with pytest.raises(kr.KSPDError, match="Take its transform away"):
        read_data(Own(lookalikes / "test", NORMALISED))
    with pytest.raises(kr.KSPDError, match="Unknown split 'dev'"):
        read_data({"dev": Own(lookalikes / "test")})
    with pytest.raises(kr.KSPDError, match="one text or one whole number"):
        read_data([(torch.zeros(3, 8, 8), torch.ones(2))])


def test_a_dataset_is_announced_without_the_path_of_its_table(photos, capsys):
    read_data(ImageFolder(photos / "train"))
    assert capsys.readouterr().err == "Read the dataset: 24 images, 4 classes.\n"
