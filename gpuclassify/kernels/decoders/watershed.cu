// Objects from the probabilities of classes. The kernels run in the order of this file, with `choose`, `join` and
// `rename_regions` in rounds, and give what engines/base/decoders/watershed.py gives.
// Parameters: THREADS, and the constants of that module, which also explains the words.
#include "decoders/search.cuh"

enum { OPEN, SEED, BESIDE_DOUBT, IN_DOUBT };

struct Watershed {
  Search search;       // Its `seeds` hold each pixel's region as the work goes on.
  u32* active_rounds;  // The number of rounds in which a region has joined another.
  u32 *parents, *sizes, *states;  // [name].
  u64* best;                      // [name]: the rank of the highest edge that the region may cross, or 0.
  u32 *levels, *distances, *other_distances;  // [pixel]. Distances are squared.
  u32 weights[3];
  int wanted_planes[2], rim_planes[2];  // The start and the stop along z.
  int objects, boundary;                // Classes. Without a boundary it is -1.
  int classes_overlap, has_background;
  int axis, round;

  METHOD bool is_by_shape() const { return boundary < 0; }
  METHOD u32 name(int pixel) const { return pixel + 1; }
  METHOD u32& region(int pixel) const { return search.seeds[pixel]; }

  METHOD int length(int axis) const { return axis == 0 ? search.planes : axis == 1 ? search.rows : search.cols; }
  METHOD int pitch(int axis) const { return axis == 0 ? search.rows * search.cols : axis == 1 ? search.cols : 1; }
  METHOD int position(int pixel, int axis) const { return pixel / pitch(axis) % length(axis); }

  METHOD float inside(int pixel) const {
    const float probability = search.map(objects, pixel);
    return classes_overlap && !is_by_shape() ? probability - search.map(boundary, pixel) : probability;
  }
  METHOD bool is_inside(int pixel) const { return inside(pixel) > search.threshold; }

  METHOD bool is_wanted(int pixel) const {
    const int plane = position(pixel, 0), row = position(pixel, 1), col = position(pixel, 2);
    return plane >= wanted_planes[0] && plane < wanted_planes[1] && search.is_wanted(row, col, row + 1, col + 1);
  }

  METHOD bool is_near_rim(int pixel, int width) const {
    const int plane = position(pixel, 0), row = position(pixel, 1), col = position(pixel, 2);
    return plane < rim_planes[0] + width || plane >= rim_planes[1] - width ||
           search.is_near_rim(row, col, row + 1, col + 1, width);
  }

  // Calls `visit(neighbour, axis)` for each pixel that shares a face with this one.
  template <class Visit> METHOD void for_neighbours(int pixel, Visit visit) const {
#pragma unroll
    for (int axis = 0; axis < 3; axis++) {
      if (position(pixel, axis) > 0) visit(pixel - pitch(axis), axis);
      if (position(pixel, axis) < length(axis) - 1) visit(pixel + pitch(axis), axis);
    }
  }

  // It shortens the paths that it walks. Other threads may do so at once, as any ancestor serves as a parent.
  METHOD u32 root(u32 name) const {
    volatile u32* parent_of = parents;
    for (u32 parent = parent_of[name]; parent != name; parent = parent_of[name]) {
      const u32 grandparent = parent_of[parent];
      if (grandparent != parent) parent_of[name] = grandparent;
      name = grandparent;
    }
    return name;
  }

  METHOD bool may_join(u32 own, u32 other, u32 edge_level) const {
    if (!is_by_shape()) return states[own] == OPEN;
    const u32 top = levels[own - 1], other_top = levels[other - 1];
    const bool is_lower = top < other_top || (top == other_top && own < other);
    return is_lower && 100 * (edge_level + NECK_LEVELS) >= NECK_PERCENT * top;
  }

  // Counts a pixel of a region, unless that is known to be large enough.
  METHOD void count(u32 name, u32 enough) const {
    if (sizes[name] < enough) atomicAdd(sizes + name, 1u);
  }
  METHOD u32 min_seed_size() const { return min(MIN_SEED_SIZE, search.min_size); }
};

#define FOR_PIXELS for (int pixel = thread_number(); pixel < shed.search.pixels(); pixel += gridDim.x * THREADS)

extern "C" __global__ void __launch_bounds__(THREADS) reset(const Watershed shed) {
  FOR_PIXELS {
    const u32 name = shed.name(pixel);
    shed.region(pixel) = shed.is_inside(pixel) ? name : 0;
    shed.parents[name] = name;
    shed.sizes[name] = 0;
    shed.states[name] = OPEN;
    shed.best[name] = 0;
  }
  if (thread_number() == 0) {
    *shed.active_rounds = 0;
    *shed.search.outcome = {0, 0};
  }
}

// Unites the pixels of each patch under its first. If a root gets a parent meanwhile, that is united in its place.
extern "C" __global__ void __launch_bounds__(THREADS) connect(const Watershed shed) {
  FOR_PIXELS {
    if (!shed.region(pixel)) continue;
    shed.for_neighbours(pixel, [&](int neighbour, int) {
      if (neighbour > pixel || !shed.region(neighbour)) return;
      u32 first = shed.name(neighbour), second = shed.name(pixel);
      while (first != second) {
        const int first_root = shed.root(first), second_root = shed.root(second);
        const u32 later = max(first_root, second_root);
        first = min(first_root, second_root);
        second = later == first ? first : atomicMin(shed.parents + later, first);
        if (second == later) break;
      }
    });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) name_patches(const Watershed shed) {
  FOR_PIXELS {
    if (!shed.region(pixel)) continue;
    const u32 patch = shed.region(pixel) = shed.root(shed.name(pixel));
    shed.count(patch, shed.min_seed_size());
    if (shed.is_by_shape() && shed.is_near_rim(pixel, 1)) shed.states[patch] = IN_DOUBT;
  }
}

// Drops the specks that are no seeds, and begins the distances: from the background, or from the seeds.
extern "C" __global__ void __launch_bounds__(THREADS) drop_specks(const Watershed shed) {
  FOR_PIXELS {
    u32& patch = shed.region(pixel);
    if (shed.is_by_shape()) {
      shed.distances[pixel] = patch ? (u32)MAX_LEVEL * MAX_LEVEL : 0;
    } else {
      if (patch && shed.sizes[patch] < shed.min_seed_size()) patch = 0;
      shed.distances[pixel] = patch ? 0 : MAX_GROWTH * PIXEL_LEVELS * MAX_GROWTH * PIXEL_LEVELS + 1;
    }
  }
}

// Takes the distances one axis further, into `other_distances`.
extern "C" __global__ void __launch_bounds__(THREADS) spread(const Watershed shed) {
  const int pitch = shed.pitch(shed.axis);
  const u64 weight = shed.weights[shed.axis];
  FOR_PIXELS {
    const int before = shed.position(pixel, shed.axis), after = shed.length(shed.axis) - 1 - before;
    u64 least = shed.distances[pixel];
    for (int steps = 1; steps <= max(before, after) && weight * steps * steps < least; steps++) {
      const auto consider = [&](int other) {
        const u64 distance = shed.distances[other] + weight * steps * steps;
        if (distance < least) least = distance;
      };
      if (steps <= before) consider(pixel - steps * pitch);
      if (steps <= after) consider(pixel + steps * pitch);
    }
    shed.other_distances[pixel] = least;
  }
}

INLINE void open_by_shape(const Watershed& shed, int pixel) {
  const u32 patch = shed.region(pixel);
  shed.levels[pixel] = sqrt((double)shed.distances[pixel]);
  if (!patch) return;
  if (shed.states[patch] == IN_DOUBT && shed.is_wanted(pixel)) shed.search.outcome->is_cut = 1;
  shed.region(pixel) = shed.name(pixel);
}

INLINE void open_around_seeds(const Watershed& shed, int pixel) {
  const float inside = shed.inside(pixel);
  shed.levels[pixel] = (fminf(fmaxf(inside, -1), 1) + 1) * (MAX_LEVEL / 2);

  bool is_foreground, is_unknown;
  if (shed.has_background) {
    is_foreground = shed.is_inside(pixel) || inside + shed.search.map(shed.boundary, pixel) > 0.5f;
    is_unknown = is_foreground && shed.is_near_rim(pixel, MIN_SEED_SIZE);
  } else {
    is_foreground = shed.distances[pixel] <= MAX_GROWTH * PIXEL_LEVELS * MAX_GROWTH * PIXEL_LEVELS;
    is_unknown = shed.is_near_rim(pixel, MIN_SEED_SIZE + MAX_GROWTH);
  }

  u32& region = shed.region(pixel);
  const u32 state = is_unknown ? IN_DOUBT : region ? SEED : OPEN;
  if (!region && (is_foreground || is_unknown)) region = shed.name(pixel);
  if (region && shed.states[region] < state) atomicMax(shed.states + region, state);
}

// Gives each pixel its level and its first region.
extern "C" __global__ void __launch_bounds__(THREADS) open_pixels(const Watershed shed) {
  FOR_PIXELS {
    shed.parents[shed.name(pixel)] = shed.name(pixel);
    shed.sizes[shed.name(pixel)] = 0;
    if (shed.is_by_shape())
      open_by_shape(shed, pixel);
    else
      open_around_seeds(shed, pixel);
  }
}

// Finds the highest edge that each region may cross.
extern "C" __global__ void __launch_bounds__(THREADS) choose(const Watershed shed) {
  if (*shed.active_rounds < shed.round) return;
  FOR_PIXELS {
    const u32 own = shed.region(pixel);
    if (!own) continue;
    u64 best = 0;
    shed.for_neighbours(pixel, [&](int neighbour, int axis) {
      const u32 other = shed.region(neighbour);
      if (!other || other == own) return;
      const u64 lower = min((int)shed.levels[pixel], (int)shed.levels[neighbour]);
      const u64 higher = max((int)shed.levels[pixel], (int)shed.levels[neighbour]);
      const u64 rank = lower << 48 | higher << 32 | (1 + 3u * min(pixel, neighbour) + axis);
      if (rank > best && shed.may_join(own, other, lower)) best = rank;
    });
    if (best > shed.best[own]) atomicMax(shed.best + own, best);
  }
}

// Makes the region across that edge the parent. Of two regions that choose each other, the first stays.
extern "C" __global__ void __launch_bounds__(THREADS) join(const Watershed shed) {
  if (*shed.active_rounds < shed.round) return;
  bool has_joined = false;
  FOR_PIXELS {
    const u32 own = shed.name(pixel);
    const u64 rank = shed.best[own];
    if (!rank) continue;
    const u32 edge = (u32)rank - 1;
    const int first = edge / 3, second = first + shed.pitch(edge % 3);
    const u32 other = shed.region(first) == own ? shed.region(second) : shed.region(first);
    if (shed.best[other] != rank || own > other) shed.parents[own] = other;
    has_joined = true;
  }
  if (has_joined) *shed.active_rounds = shed.round + 1;
}

extern "C" __global__ void __launch_bounds__(THREADS) rename_regions(const Watershed shed) {
  if (*shed.active_rounds <= shed.round) return;
  FOR_PIXELS {
    if (!shed.region(pixel)) continue;
    shed.region(pixel) = shed.root(shed.region(pixel));
    shed.best[shed.name(pixel)] = 0;
  }
}

// Drops the regions that have reached no seed, and counts the others' pixels.
extern "C" __global__ void __launch_bounds__(THREADS) measure(const Watershed shed) {
  FOR_PIXELS {
    u32& region = shed.region(pixel);
    if (region && !shed.is_by_shape() && shed.states[region] == OPEN) region = 0;
    if (region) shed.count(region, shed.search.min_size);
  }
}

// A small object beside one in doubt might be large enough without that.
extern "C" __global__ void __launch_bounds__(THREADS) spread_doubt(const Watershed shed) {
  FOR_PIXELS {
    const u32 own = shed.region(pixel);
    if (!own || shed.states[own] != SEED || shed.sizes[own] >= shed.search.min_size) continue;
    shed.for_neighbours(pixel, [&](int neighbour, int) {
      if (shed.region(neighbour) && shed.states[shed.region(neighbour)] == IN_DOUBT) shed.states[own] = BESIDE_DOUBT;
    });
  }
}

// `round` is now the number of rounds that have run.
extern "C" __global__ void __launch_bounds__(THREADS) name_pixels(const Watershed shed) {
  if (*shed.active_rounds == shed.round) {
    if (thread_number() == 0) shed.search.outcome->is_unfinished = 1;
    return;
  }
  FOR_PIXELS {
    u32& region = shed.region(pixel);
    if (!region) continue;
    if (shed.states[region] >= BESIDE_DOUBT && shed.is_wanted(pixel)) shed.search.outcome->is_cut = 1;
    if (shed.sizes[region] < shed.search.min_size) region = 0;
  }
}
