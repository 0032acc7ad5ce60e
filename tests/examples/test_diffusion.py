"""The diffusers example, on a small latent."""

import re

import pytest

from examples import diffusion


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:attnkit leaves PyTorch's attention")
def test_both_sides_agree(capsys):
    diffusion.main(latent=28, rounds=1)
    errors = re.findall(r"stock [\d.]+ s, attnkit [\d.]+ s, .* differ by (\S+)", capsys.readouterr().out)
    assert [float(error) for error in errors] == pytest.approx([0, 0], abs=1e-4)
