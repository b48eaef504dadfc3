import pytest
import seeded
import torch
from conftest import ORACLES
from stochflow.vae import Autoencoder, LinearAutoencoder, architecture, init_linear, kl_divergence
from torch.utils.flop_counter import FlopCounterMode

from stochflow import devices, unet
from stochflow.pretrained.inception import Inception


def randomised(network):
    network.load_state_dict(seeded.weights(network))
    return network.eval().requires_grad_(False)


@pytest.mark.parametrize(("channels", "height", "width"), [(1, 30, 30), (3, 127, 127), (13, 9, 21), (2, 1, 1)])
def test_unet_takes_any_channels_and_size(channels, height, width):
    model = randomised(unet.UNet(**unet.architecture(channels, min(height, width), 6)))
    x = torch.randn(2, channels, height, width)
    v, eta = model(x, torch.rand(2))
    assert v.shape == eta.shape == x.shape
    assert not torch.allclose(v, eta)


def test_unet_depends_on_time_and_keeps_the_batch_apart():
    model, x = randomised(unet.UNet(3, [16, 64], 2)), torch.randn(3, 3, 8, 8)
    together = model(x, torch.tensor([0.1, 0.5, 0.9]))[0]
    torch.testing.assert_close(together[1:2], model(x[1:2], torch.tensor(0.5))[0], atol=1e-4, rtol=1e-4)
    assert (together[1:2] - model(x[1:2], torch.tensor(0.6))[0]).abs().mean() > 0.01


@pytest.mark.parametrize(("side", "latent_side"), [(30, 8), (127, 32), (4, 1)])
def test_the_autoencoder_pads_and_loses_no_border(side, latent_side):
    vae = Autoencoder(**architecture("train", 2, side, 6))
    mean = vae.encode(torch.randn(1, 2, side, side))
    assert mean.shape == (1, 21, latent_side, latent_side)
    assert vae.decode(mean).shape == (1, 2, 4 * latent_side, 4 * latent_side)


def test_the_untrained_autoencoder_is_the_best_linear_code_for_what_the_thumbnail_misses():
    x = torch.randn(64, 3, 16, 16).cumsum(2).cumsum(3)
    vae = Autoencoder(**architecture("train", 3, 16, 4)).requires_grad_(False)
    init_linear(vae, x)
    missed = x - vae.shortcut.enlarge(torch.nn.functional.avg_pool2d(x, 4))
    blocks = missed.reshape(64, 3, 4, 4, 4, 4).permute(0, 2, 4, 1, 3, 5).reshape(-1, 48)
    least = torch.linalg.svdvals(blocks)[29:].square().sum()  # Eckart and Young
    torch.testing.assert_close((vae.decode(vae.encode(x)) - x).square().sum(), least, rtol=1e-3, atol=0)


def test_kl_matches_torch_distributions():
    mean, logvar = torch.randn(2, 3, 4)
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(mean, (logvar / 2).exp()), normal(0, 1)).sum()
    torch.testing.assert_close(kl_divergence(mean, logvar), expected)


@pytest.mark.parametrize("name", ["standard", "torchvision"])
def test_inception_matches_torch_fidelity_and_torchvision(name):
    features = randomised(Inception(standard=name == "standard"))((seeded.images().float() - 128) / 128)
    torch.testing.assert_close(features[:, ::32], torch.tensor(ORACLES["inception"][name]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("channels", [1, 3, 13, 40])
@pytest.mark.parametrize("fitted_on", [torch.randn, torch.ones])
def test_the_linear_autoencoder_returns_any_16_bit_image_exactly(channels, fitted_on):
    linear = LinearAutoencoder(channels, 16 * channels)
    linear.fit(fitted_on(2, channels, 8, 8))
    x = torch.randint(2**16, (2, channels, 10, 13)).float()
    with devices.mixed_precision():
        latent = devices.place(linear).encode(devices.send(x))
        assert latent.shape == (2, 16 * channels, 3, 4)
        assert torch.equal(linear.decode(latent)[..., :10, :13].round().cpu(), x)


def test_the_small_unet_is_local_and_the_papers_is_not():
    x = torch.randn(1, 3, 8, 200)
    for width, local in [(8, True), (128, False)]:
        model = randomised(unet.UNet(**unet.architecture(3, 8, width)))
        whole, part = (model(z, torch.tensor(0.5))[0][..., :40] for z in (x, x[..., :100]))
        assert torch.allclose(whole, part, atol=1e-3, rtol=1e-3) == local


@pytest.mark.parametrize(("channels", "size"), [(3, 64), (48, 16), (16, 16), (208, 16)])
def test_the_default_unet_is_small_whatever_it_is_given(channels, size):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        unet.UNet(**unet.architecture(channels, size, None))(torch.empty(1, channels, size, size), torch.empty(1))
    assert counter.get_total_flops() < (0.5e9 if channels < 100 else 4e9)
