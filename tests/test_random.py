import torch
from scipy import stats

import diffsamp as ds
from diffsamp.support.seeds import sample_keys
from diffsamp_kernels.random import signed, split


def test_the_generator_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [word % 2**64 for word in split(torch.tensor(1234567), torch.arange(3)).tolist()] == published


def test_a_key_is_a_word_of_the_seeds_first_word():
    seed = 2**64 - 5
    assert torch.equal(
        sample_keys(seed, range(-2, 9)), split(split(torch.tensor(signed(seed)), 0), torch.arange(-2, 9))
    )


def test_noise_is_gaussian_and_uncorrelated():
    noise = torch.cat([ds.randn((20, 5001), seed) for seed in (0, 1)])
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert (noise.corrcoef() - torch.eye(40)).abs().max() < 0.07
    assert abs((noise[:, 1:] * noise[:, :-1]).mean()) < 0.01
