// The jobs of a rank's plan, whose rows draw by their places in the batch of all the ranks.
#pragma once
#define DK_PLACED
#include "cuda/jobs.cuh"
