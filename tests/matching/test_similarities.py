import numpy as np
import pytest
import scipy.optimize
import skimage.data
import torch
from PIL import Image
from torchvision.transforms.functional import normalize, to_tensor

import kspd_retrieval as kr


@pytest.fixture
def pair():
    return torch.randn(4, 2, 3, dtype=torch.float64), torch.randn(4, 2, 2, dtype=torch.float64)


def points(feature_map):
    return torch.nn.functional.normalize(feature_map.flatten(1).T, dim=1).numpy()


def mean_kernel(a, b, kernel):
    return np.mean([kernel(x, y) for x in points(a) for y in points(b)])


def gaussian(x, y):
    return np.exp(-2 * np.sum((x - y) ** 2))


def test_match_kernels_and_mmd_are_their_double_sums(pair):
    a, b = pair
    quantized = kr.match_kernel(a, b, "quantized", codebook=torch.eye(4))
    assert quantized == pytest.approx(mean_kernel(a, b, lambda x, y: gaussian(x, y) * (x.argmax() == y.argmax())))
    assert kr.match_kernel(a, b, "linear") == pytest.approx(mean_kernel(a, b, np.dot))
    aa, bb, ab = (mean_kernel(p, q, gaussian) for p, q in ((a, a), (b, b), (a, b)))
    assert kr.match_kernel(a, b) == pytest.approx(ab)
    assert kr.mmd(a, b) == pytest.approx(np.sqrt(aa + bb - 2 * ab))


def test_emd_agrees_with_a_linear_programme(pair):
    cost = 1 - points(pair[0]) @ points(pair[1]).T
    margins = np.vstack([np.kron(np.eye(6), np.ones(4)), np.kron(np.ones(6), np.eye(4))])
    optimum = scipy.optimize.linprog(cost.ravel(), A_eq=margins, b_eq=[1 / 6] * 6 + [1 / 4] * 4).fun
    assert kr.emd(*pair) == pytest.approx(optimum)
    assert kr.emd(*pair, blur=0.03) == pytest.approx(optimum, abs=0.02)


@pytest.mark.parametrize("distance", [kr.mmd, lambda a, b: kr.emd(a, b, blur=0.1)])
def test_the_distances_for_training_have_true_gradients(pair, distance):
    assert torch.autograd.gradcheck(distance, [x.requires_grad_() for x in pair])


def test_keypoints_find_a_known_crop_and_not_an_unrelated_photograph(pretrained):
    def feature_map(image):
        x = normalize(to_tensor(image.resize((320, 320))), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        return pretrained.backbone(x[None])["earlier_map"][0]

    photograph = Image.fromarray(skimage.data.astronaut())
    whole = feature_map(photograph)
    found = kr.match_keypoints(feature_map(photograph.crop((96, 32, 480, 416))), whole)
    assert len(found) > 60
    (scale_x, left), (scale_y, top) = (np.polyfit(found.first[:, i], found.second[:, i], 1) for i in (0, 1))
    assert [scale_x, scale_y, left, top] == pytest.approx([0.75, 0.75, 96 / 512, 32 / 512], abs=0.04)
    assert len(kr.match_keypoints(feature_map(Image.fromarray(skimage.data.coffee())), whole)) < len(found) / 6
