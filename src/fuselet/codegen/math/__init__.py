"""Math functions of float32 and float64, from IEEE operations alone: the same bits on every target."""
