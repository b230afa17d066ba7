"""Finding the hidden states behind observations that never recur."""
