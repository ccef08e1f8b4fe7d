"""Three ways to serve a pass, from the fastest to the most tolerant: lean, general, plain."""

PASS_TOKENS = 240  # past this a CPU gains nothing, and Stop and other answers wait longer
GPU_PASS_TOKENS = 2048
