// Where a convolution's results go. A transposed one is an ordinary one with a set of filters for each *phase*: for
// each of the outputs that lie between two inputs. Chunks of filters run [phase z][phase y][chunk][phase x], so that
// neighbours are stored together.
// Parameters: UP_Z, UP_Y, UP_X: the phases along each axis.
#include "graph/job.cuh"
static_assert(UP_Z > 0 && UP_Y > 0 && UP_X > 0, "an ordinary convolution has one phase");

struct Destination {
  int channel;
  Site shift;
  bool real;

  __device__ __forceinline__ Destination(const Job& job, int filter) {
    const int chunks = chunks_of(job.out_channels), chunk = filter / 8 / UP_X, phase = UP_Z * UP_Y > 1 ? chunk / chunks : 0;
    channel = (chunk - phase * chunks) * 8 + filter % 8;
    shift = {phase / UP_Y - job.trim[0], phase % UP_Y - job.trim[1], filter / 8 % UP_X - job.trim[2]};
    real = chunk < UP_Z * UP_Y * chunks;
  }

  // Whether a site of the grid has a place in the output, and which.
  __device__ __forceinline__ bool place(const Job& job, Site site, int& index) const {
    const int z = site.z * UP_Z + shift.z, y = site.y * UP_Y + shift.y, x = site.x * UP_X + shift.x;
    index = (z * job.out_shape[1] + y) * job.out_shape[2] + x;
    return real & within(z, job.out_shape[0]) & within(y, job.out_shape[1]) & within(x, job.out_shape[2]);
  }
};
