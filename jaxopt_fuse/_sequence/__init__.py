"""Operations on padded batches of variable-length sequences."""
