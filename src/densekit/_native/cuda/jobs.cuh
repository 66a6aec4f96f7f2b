// All that a generated kernel may name.
#pragma once
#include "cuda/chain.cuh"
#include "cuda/draws.cuh"
#include "cuda/elementwise.cuh"
#include "cuda/formulas.cuh"
#include "cuda/gather.cuh"
#include "cuda/learning.cuh"
#include "cuda/mixing.cuh"
#include "cuda/product.cuh"
#include "cuda/resident.cuh"
#include "cuda/steps.cuh"
#include "cuda/tables.cuh"
