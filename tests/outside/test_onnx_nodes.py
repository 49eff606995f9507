"""ONNX's 47 node cases for its five normalization operators, with every output and its tolerance.

Left out are their `_expanded` twins, which spell the same data in other operators.
"""

import numpy as np
import pytest

import anynorm
from tests.support import to_numpy


def batch(run, x, scale, bias, mean, var, epsilon=1e-5, momentum=0.9, training_mode=0):
    if not training_mode:
        return [run(anynorm.batch_norm, x, mean, var, scale, bias, eps=epsilon)]
    y, stats = run(
        anynorm.batch_norm, x, None, None, scale, bias, True, eps=epsilon, return_stats=True
    )
    # ONNX's running variance is the biased one, which `Stats` holds, not PyTorch's unbiased one.
    pairs = (mean, stats.mean), (var, stats.var)
    return [y, *(momentum * old + (1 - momentum) * to_numpy(new) for old, new in pairs)]


def instance(run, x, scale, bias, epsilon=1e-5):
    return [run(anynorm.instance_norm, x, None, None, scale, bias, eps=epsilon)]


def group(run, x, scale, bias, num_groups, epsilon=1e-5):
    return [run(anynorm.group_norm, x, num_groups, scale, bias, epsilon)]


def layer(run, x, scale, bias, axis=-1, epsilon=1e-5):
    y, stats = run(anynorm.layer_norm, x, x.shape[axis:], scale, bias, epsilon, return_stats=True)
    kept = x.shape[:axis] + (1,) * len(x.shape[axis:])
    return [y, *(each.reshape(kept) for each in (stats.mean, stats.rstd(epsilon)))]


def rms(run, x, scale, axis=-1, epsilon=1e-5):
    return [run(anynorm.rms_norm, x, x.shape[axis:], scale, epsilon)]


@pytest.mark.interpreter(slow=True)
def test_every_node_case_passes(backend, node_cases):
    from onnx.helper import get_attribute_value

    norms = {"Batch": batch, "Instance": instance, "Group": group, "Layer": layer, "RMS": rms}
    norms = {f"{name}Normalization": norm for name, norm in norms.items()}
    passed = 0
    for case in node_cases:
        nodes = case.model.graph.node
        if len(nodes) != 1 or nodes[0].op_type not in norms:
            continue
        attributes = {each.name: get_attribute_value(each) for each in nodes[0].attribute}
        ((inputs, outputs),) = case.data_sets

        found = norms[nodes[0].op_type](backend.run, *inputs, **attributes)

        assert to_numpy(found[0]).dtype == outputs[0].dtype, case.name
        for actual, expected in zip(map(to_numpy, found), outputs, strict=True):
            assert actual.shape == expected.shape, case.name
            np.testing.assert_allclose(actual, expected, case.rtol, case.atol, err_msg=case.name)
        passed += 1
    assert passed >= 47
