// The first two steps from a loop to a fast product, for docs/linear-layer.md.
//
// Both multiply stacks of packed n x n float32 matrices. A block of 16 x 16 threads makes a square
// of one result, and each thread one number.

constexpr int side = 16;

struct Stacks {
  const float *a, *b;
  float *out;
  long long n;
};

// Which number this thread makes.
struct Place {
  int x = threadIdx.x % side, y = threadIdx.x / side, row, column;
  long long first; // where its matrix starts

  __device__ explicit Place(int n) {
    const int squares = (n + side - 1) / side;
    row = blockIdx.x / squares % squares * side + y;
    column = blockIdx.x % squares * side + x;
    first = 1LL * (blockIdx.x / (squares * squares)) * n * n;
  }
};

// Two loads from global memory for each multiplication.
extern "C" __global__ void naive(Stacks stacks) {
  const int n = stacks.n;
  const Place at(n);
  if (at.row >= n || at.column >= n)
    return;
  const float *a = stacks.a + at.first, *b = stacks.b + at.first;
  float sum = 0;
  for (int k = 0; k < n; k++)
    sum += a[at.row * n + k] * b[k * n + at.column];
  stacks.out[at.first + at.row * n + at.column] = sum;
}

// The block loads a square of each operand into shared memory, where 16 threads use each number.
extern "C" __global__ void tiled(Stacks stacks) {
  __shared__ float left[side][side], right[side][side];
  const int n = stacks.n;
  const Place at(n);
  const float *a = stacks.a + at.first, *b = stacks.b + at.first;
  float sum = 0;
  for (int start = 0; start < n; start += side) {
    left[at.y][at.x] = at.row < n && start + at.x < n ? a[at.row * n + start + at.x] : 0;
    right[at.y][at.x] = start + at.y < n && at.column < n ? b[(start + at.y) * n + at.column] : 0;
    __syncthreads();
    for (int k = 0; k < side; k++)
      sum += left[at.y][k] * right[k][at.x];
    __syncthreads();
  }
  if (at.row < n && at.column < n)
    stacks.out[at.first + at.row * n + at.column] = sum;
}
