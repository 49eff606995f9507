"""Which tests of the shared suite run on JAX's arrays, and how their gradients are taken.

Any that is not named here runs on the kernels in the slow set. The reference, which XLA is slow to
compile, takes those that Triton's interpreter takes in the quick set.
"""

import pytest

# The tests that need what JAX's arrays lack, by file, by name, or by name and parameter.
WRITTEN_TO = {
    "test_out",
    "test_a_bad_scale_in_an_array_is_refused_before_anything_is_written",
    "test_a_mistake_is_named_and_nothing_is_written[batch_norm-momentum0]",
    "test_a_mistake_is_named_and_nothing_is_written[batch_norm-momentum1]",
    "test_a_padded_batch_trains_as_its_clips_laid_end_to_end",
    "test_an_empty_input_leaves_running_statistics_alone",
    "test_batch_norm_on_few_pixels_is_right[True]",
    "test_gradients_that_are_equal_are_separate_arrays",
    "test_moments_are_the_forwards_to_the_bit_and_write_nothing",
    "test_momentum_sets_how_far_they_move",
    "test_rows_are_scaled_in_any_layout_under_a_mask_and_with_given_statistics",
    "test_running_statistics_leave_out_instances_with_too_few_values",
    "test_running_statistics_leave_out_segments_that_are_too_short",
    "test_running_statistics_may_have_any_dtype",
    "test_running_statistics_may_not_share_memory",
    "test_running_statistics_move_towards_the_unbiased_ones",
    "test_strided_running_statistics_are_updated_in_place",
    "test_the_output_may_overwrite_a_masked_input",
    "test_the_result_may_overwrite_the_input",
}
STRIDED = {
    "test_a_mistake_is_named_and_nothing_is_written[batch_norm-out2]",
    "test_a_mistake_is_named_and_nothing_is_written[batch_norm-running_mean]",
    "test_norms_with_channels_keep_channels_last_and_no_other_order",
    "test_standardize_and_another_channel_axis_keep_the_inputs_order",
    "test_the_inputs_gradient_follows_the_input",
}
WITH_ROUTINES = {
    "test_checksum",
    "test_a_changing_option_compiles_nothing_and_keeps_a_bounded_cache",
    "test_a_prepared_call_follows_a_changing_constant",
    "test_a_prepared_call_takes_other_offsets",
    "test_new_sizes_need_no_new_routine",
    "test_the_thread_count_changes_no_bit",  # XLA sets that.
}
# Not for the reference, whose operators are XLA's and flush subnormals to zero.
WITH_SUBNORMALS = {"test_a_row_of_zeros_has_scale_one_and_a_nan_makes_its_rows_scale_nan"}

QUICK = {
    "test_a_mistake_in_backward_is_named",
    "test_a_mistake_is_named_and_nothing_is_written",
    "test_every_norm_follows_the_formula",
    "test_segments_of_any_length_are_samples[instance-own]",
    "test_with_segments[instance-False]",
}


def takes(item, backend):
    """Whether the test `item` runs on JAX's `backend`. If that is slow, it is marked so."""
    names = {item.path.stem, item.originalname, item.name.replace(f"{backend}-", "")}
    if item.path.parent.name != "contract" or names & (WRITTEN_TO | STRIDED | WITH_ROUTINES):
        return False
    if backend.name == "reference":
        is_for_it = any(mark.args == ("reference",) for mark in item.iter_markers("only"))
        marks = item.iter_markers("interpreter")
        is_for_it |= any(not mark.kwargs.get("slow") for mark in marks)
        if not is_for_it or names & WITH_SUBNORMALS:
            return False
    if backend.name == "reference" or not names & QUICK:
        item.add_marker(pytest.mark.slow)
    return True


def differentiate(run, operands, seeds):
    """`run(**operands)`, and the operands' gradients for `seeds` as those of its first results."""
    import jax

    def split(operands):
        results = run(**operands)
        return results[: len(seeds)], results

    @jax.jit
    def both(operands, seeds):
        _, pull_back, results = jax.vjp(split, operands, has_aux=True)
        return results, *pull_back(seeds)

    return both(operands, tuple(seeds))
