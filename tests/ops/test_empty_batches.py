import torch


def test_a_step_with_no_output_rows_samples_nothing(cpu):
    # The strides that numpy 2 gives such an array. Not through numpy, since version 1 mends them.
    assert cpu._processor.sample(torch.empty_strided((0, 5), (0, 0)), []) == []
