import numpy as np
import pytest

from castscan.export.gptq import MAX_QUANTIZED_VALUE, quantize_weights


def generate_layer(seed, correlation_scale):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(48, 500)) + correlation_scale * rng.normal(size=(48, 3)) @ rng.normal(size=(3, 500))
    return rng.normal(size=(16, 48)).astype(np.float32), inputs


def simulate_nncf_rounding(weights):
    scale = np.abs(weights).max(axis=1, keepdims=True) / MAX_QUANTIZED_VALUE
    return np.floor(weights / scale + 0.5001) * scale


@pytest.mark.parametrize("seed", range(5))
def test_output_error_is_lower_than_round_to_nearest(seed):
    weights, inputs = generate_layer(seed, correlation_scale=10)
    errors = [
        ((simulate_nncf_rounding(candidate) - weights) @ inputs).std()
        for candidate in (quantize_weights(weights, inputs @ inputs.T), weights)
    ]
    assert errors[0] < errors[1] / 3


def test_uncorrelated_inputs_reduce_to_round_to_nearest():
    weights, _ = generate_layer(0, correlation_scale=0)
    np.testing.assert_allclose(
        simulate_nncf_rounding(quantize_weights(weights, np.eye(48))), simulate_nncf_rounding(weights), atol=1e-5
    )


@pytest.mark.parametrize("zero_inputs", [slice(0, 10), slice(None)])
def test_zero_inputs_and_filters_are_numerically_stable(zero_inputs):
    weights, inputs = generate_layer(0, correlation_scale=10)
    inputs[zero_inputs], weights[3] = 0, 0
    result = quantize_weights(weights, inputs @ inputs.T)
    np.testing.assert_allclose(result, weights, atol=0.3)
    np.testing.assert_allclose(np.abs(result).max(axis=1), np.abs(weights).max(axis=1), rtol=1e-5, atol=1e-12)
