"""Write oracles.json: what independent libraries compute on the weights and inputs of seeded.py.

    pip install torchmetrics==1.9.0 diffusers==0.44.0 POT scikit-image scikit-learn
    pip install --no-deps --target VISION torch-fidelity==0.4.0 torchvision==0.28.0
    PYTHONPATH=. python tests/record_oracles.py VISION

The last two are kept apart because the others fail to import beside a torchvision built for another torch.
"""

import importlib
import json
import sys
import types
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import seeded
import torch
from stochflow.vae import Autoencoder

from stochflow.pretrained.inception import Inception


def without_init(*packages):
    """Make packages importable without running their __init__, which needs torchvision's compiled operators."""
    for name in packages:
        package = types.ModuleType(name)
        package.__spec__ = find_spec(name)
        package.__path__ = package.__spec__.submodule_search_locations
        sys.modules[name] = package


def inception_features():
    without_init("torchvision", "torchvision.models", "torch_fidelity")
    sys.modules["torchvision.transforms._presets"] = sys.modules["torchvision.transforms"] = MagicMock()
    state = seeded.weights(Inception(standard=True))
    ordinary = importlib.import_module("torchvision.models.inception").Inception3(aux_logits=False, init_weights=False)
    ordinary.fc = torch.nn.Identity()
    ordinary.load_state_dict(state)
    fidelity = importlib.import_module("torch_fidelity.feature_extractor_inceptionv3")
    fidelity.load_state_dict_from_url = lambda *_, **__: (
        state | {"fc.weight": torch.zeros(1008, 2048), "fc.bias": torch.zeros(1008)}
    )
    standard = fidelity.FeatureExtractorInceptionV3("inception", ["2048"])
    return {
        "standard": standard.eval()(seeded.images())[0][:, ::32].tolist(),
        "torchvision": ordinary.eval()((seeded.images().float() - 128) / 128)[:, ::32].tolist(),
    }


def distances():
    from torchmetrics.image.fid import _compute_fid
    from torchmetrics.image.kid import poly_mmd

    x, y = seeded.features()
    return {"fid": float(_compute_fid(x.mean(0), x.T.cov(), y.mean(0), y.T.cov())), "kid": float(poly_mmd(x, y))}


def sinkhorn():
    import ot

    x, y = (points.numpy() for points in seeded.features())
    a, b, cost = ot.unif(60), ot.unif(45), ot.dist(x, y[:45])
    return {s: float(ot.sinkhorn2(a, b, s**2 * cost, 0.1, method="sinkhorn_log", numItermax=10**5)) for s in (0.1, 0.3)}


def autoencoder():
    from diffusers import AutoencoderKL
    from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint

    theirs = AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=(128, 256, 512),
        layers_per_block=2,
        latent_channels=3,
    )
    theirs.load_state_dict(convert_ldm_vae_checkpoint(seeded.weights(Autoencoder()), theirs.config))
    posterior = theirs.encode(seeded.array("image", 1, 3, 12, 12)).latent_dist
    image = theirs.decode(seeded.array("latent", 1, 3, 2, 2)).sample
    return {
        name: x.flatten().tolist()
        for name, x in [("mean", posterior.mean), ("logvar", posterior.logvar), ("image", image)]
    }


def tiny_autoencoder():
    from diffusers import AutoencoderTiny

    theirs = AutoencoderTiny(latent_channels=16)
    theirs.load_state_dict(seeded.tiny_weights(theirs.state_dict()))
    latent = theirs.encode(seeded.array("image", 1, 3, 16, 16)).latents
    image = theirs.decode(seeded.array("latent", 1, 16, 1, 1)).sample
    shapes = {name: list(tensor.shape) for name, tensor in theirs.state_dict().items()}
    return {"latent": latent.flatten().tolist(), "image": image.flatten().tolist(), "shapes": shapes}


def similarities():
    from skimage.metrics import peak_signal_noise_ratio, structural_similarity

    pairs = list(zip(*(((x.double() + 1) / 2).numpy() for x in seeded.pair()), strict=True))
    wang = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    return {
        "psnr": [peak_signal_noise_ratio(x, y, data_range=1) for x, y in pairs],
        "ssim": [structural_similarity(x, y, data_range=1, **wang) for x, y in pairs],
    }


def downstream():
    from sklearn import metrics

    truth, logits = seeded.masks()
    known = truth[truth >= 0], logits.argmax(1)[truth >= 0]
    scores = {"miou": metrics.jaccard_score(*known, average="macro"), "macc": metrics.balanced_accuracy_score(*known)}
    truth, logits = (x.numpy() for x in seeded.labels())
    for average in ("micro", "macro"):
        scores[f"ap_{average}"] = metrics.average_precision_score(truth, logits, average=average)
        scores[f"f1_{average}"] = metrics.f1_score(truth, logits > 0, average=average)
    return {name: 100 * float(score) for name, score in scores.items()}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    record = {"kl-f4": autoencoder(), "sinkhorn": sinkhorn(), **distances(), **similarities()}
    record |= {"taesd3": tiny_autoencoder(), "downstream": downstream()}
    sys.path.append(sys.argv[1])
    record["inception"] = inception_features()
    record["versions"] = {
        name: version(name)
        for name in (
            "torch-fidelity",
            "torchvision",
            "torchmetrics",
            "diffusers",
            "POT",
            "scikit-image",
            "scikit-learn",
        )
    }
    Path(__file__).with_name("oracles.json").write_text(json.dumps(record) + "\n")
