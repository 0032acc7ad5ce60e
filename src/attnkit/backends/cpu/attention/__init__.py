"""The attention kernel: two engines that share their score options, their softmax and their last stage."""
