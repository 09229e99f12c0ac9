// Objects from star-shaped polygons. These kernels give what engines/base/decoders/polygons.py gives.
// That module goes through the polygons one by one. Here `nominate` and `settle` take turns: each round keeps all
// polygons that no likelier one can still drop, so the outcome is the same.
// Parameters: THREADS, RAYS, and the constants of that module.
#include "decoders/search.cuh"

enum { ABSENT, OPEN, KEPT, DROPPED, DROPPED_IN_DOUBT };

struct Counters {
  u64 work;
  u32 longest_ray;  // The bits of a float.
  u32 nominees[2];  // Of even and of odd rounds.
};

struct Polygons {
  Search search;                          // In the maps, but for its `seeds`, which are drawn on the input's pixels.
  const float2* directions;               // [ray]: y, then x.
  const double *drawn_rows, *drawn_cols;  // Where the grid's rows and columns lie among those.
  Counters* counters;
  u32 *states, *nominees;  // [site].
  u64* painted;            // [drawn pixel]: the rank of the likeliest kept polygon over it.
  u64 max_work;
  double zoom[2];
  int first[2], steps[2], sites[2];  // The grid of centres.
  int drawn_shape[2];
  int round;
  float nms_threshold, min_area;

  METHOD int site_count() const { return sites[0] * sites[1]; }
  METHOD int row_of(int site) const { return first[0] + site / sites[1] * steps[0]; }
  METHOD int col_of(int site) const { return first[1] + site % sites[1] * steps[1]; }
  METHOD int pixel_of(int site) const { return row_of(site) * search.cols + col_of(site); }
  METHOD float ray(int number, int pixel) const { return fminf(fmaxf(search.map(1 + number, pixel), MIN_RAY), MAX_RAY); }
  METHOD float reach() const { return __int_as_float(counters->longest_ray); }

  METHOD int drawn_pixels() const { return drawn_shape[0] * drawn_shape[1]; }
  METHOD double drawn_row(int site) const { return drawn_rows[site / sites[1]]; }
  METHOD double drawn_col(int site) const { return drawn_cols[site % sites[1]]; }
  METHOD u32 name(int site) const {
    const int row = min(max((int)drawn_row(site), 0), drawn_shape[0] - 1);
    const int col = min(max((int)drawn_col(site), 0), drawn_shape[1] - 1);
    return 1 + row * drawn_shape[1] + col;
  }

  // Counted from the polygon's centre. As in `directions`, the field x holds y.
  METHOD float2 vertex(int number, int pixel) const {
    const float length = ray(number, pixel);
    return make_float2(length * directions[number].x, length * directions[number].y);
  }

  // Likelier polygons have higher ranks, and of equals the later one.
  METHOD u64 rank(int site) const {
    const u32 bits = __float_as_uint(search.map(0, pixel_of(site)) + 0.f);
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | site;
  }
};

// A polygon's area and its box, from its centre.
struct Extent {
  float area = 0, top = 0, left = 0, bottom = 0, right = 0;

  METHOD Extent(const Polygons& polygons, int pixel) {
    float2 last = polygons.vertex(RAYS - 1, pixel);
    for (int ray = 0; ray < RAYS; ray++) {
      const float2 next = polygons.vertex(ray, pixel);
      area += (last.y * next.x - last.x * next.y) / 2;
      top = fminf(top, next.x);
      left = fminf(left, next.y);
      bottom = fmaxf(bottom, next.x);
      right = fmaxf(right, next.y);
      last = next;
    }
  }
};

struct alignas(16) Edge {
  float x, y, end_x, slope;

  METHOD Edge(float2 from, float2 to) : x(from.y), y(from.x), end_x(to.y) {
    slope = (to.x - from.x) / (end_x == x ? 1 : end_x - x);
  }
  METHOD float at(float where) const { return y + slope * (where - x); }
};

// The signed area under the lower of two edges, where both are.
INLINE float area_under(const Edge& a, const Edge& b) {
  const float left = fmaxf(fminf(a.x, a.end_x), fminf(b.x, b.end_x));
  const float right = fminf(fmaxf(a.x, a.end_x), fmaxf(b.x, b.end_x));
  if (left >= right) return 0;
  const float first_gap = a.at(left) - b.at(left), last_gap = a.at(right) - b.at(right);
  const float total_gap = fabsf(first_gap) + fabsf(last_gap);
  const float mean_gap = total_gap / 2 + fminf(first_gap * last_gap, 0) / fmaxf(total_gap, 1e-30f);
  const float area = (right - left) * ((a.at(left) + b.at(left) + a.at(right) + b.at(right)) / 4 - mean_gap / 2);
  return (a.end_x > a.x) == (b.end_x > b.x) ? area : -area;
}

extern "C" __global__ void __launch_bounds__(THREADS) reset(const Polygons polygons) {
  const int pixel = thread_number();
  if (pixel < polygons.drawn_pixels()) polygons.painted[pixel] = 0;
  if (pixel == 0) {
    *polygons.counters = {0, 0, {0, 0}};
    *polygons.search.outcome = {0, 0};
  }
}

// Opens the sites over the threshold, and finds the longest ray.
extern "C" __global__ void __launch_bounds__(THREADS) open_sites(const Polygons polygons) {
  const int site = thread_number();
  if (site >= polygons.site_count()) return;
  const int pixel = polygons.pixel_of(site);
  const float logit = polygons.search.map(0, pixel);
  polygons.states[site] = logit > polygons.search.threshold ? OPEN : ABSENT;
  if (logit <= fminf(polygons.search.threshold, FAINT_LOGIT)) return;
  float longest = 0;
  for (int ray = 0; ray < RAYS; ray++) longest = fmaxf(longest, polygons.ray(ray, pixel));
  if (__float_as_uint(longest) > polygons.counters->longest_ray)
    atomicMax(&polygons.counters->longest_ray, __float_as_uint(longest));
}

// Lists the open sites that have no likelier open neighbour. The others would mostly have to wait anyway.
extern "C" __global__ void __launch_bounds__(THREADS) nominate(const Polygons polygons) {
  const int site = thread_number();
  if (site == 0) polygons.counters->nominees[1 - polygons.round % 2] = 0;
  if (site >= polygons.site_count() || polygons.states[site] != OPEN) return;
  const int across = polygons.sites[1], row = site / across, col = site % across;
  for (int y = max(row - 1, 0); y <= min(row + 1, polygons.sites[0] - 1); y++)
    for (int x = max(col - 1, 0); x <= min(col + 1, across - 1); x++)
      if (polygons.states[y * across + x] == OPEN && polygons.rank(y * across + x) > polygons.rank(site)) return;
  polygons.nominees[atomicAdd(polygons.counters->nominees + polygons.round % 2, 1u)] = site;
}

// The polygon that a block is settling. Its edges lie in shared memory.
struct Nominee {
  const Polygons& polygons;
  const Edge* edges;
  const int row, col;
  const Extent extent;
  u64 work = 0;

  METHOD Nominee(const Polygons& polygons, const Edge* edges, int site)
      : polygons(polygons), edges(edges), row(polygons.row_of(site)), col(polygons.col_of(site)),
        extent(polygons, polygons.pixel_of(site)) {}

  // Calls `visit` for this thread's share of the sites whose polygons may touch it.
  template <class Visit> METHOD void for_near_sites(Visit visit) {
    const float reach = polygons.reach();
    const int* first = polygons.first;
    const int* steps = polygons.steps;
    const int top = max((int)floorf((row + extent.top - reach - first[0]) / steps[0]), 0);
    const int left = max((int)floorf((col + extent.left - reach - first[1]) / steps[1]), 0);
    const int bottom = min((int)((row + extent.bottom + reach - first[0]) / steps[0]) + 1, polygons.sites[0]);
    const int right = min((int)((col + extent.right + reach - first[1]) / steps[1]) + 1, polygons.sites[1]);
    for (int i = threadIdx.x; i < (bottom - top) * (right - left); i += THREADS, work++)
      visit((top + i / (right - left)) * polygons.sites[1] + left + i % (right - left));
  }

  METHOD bool overlaps(int site) {
    const int pixel = polygons.pixel_of(site);
    const float down = polygons.row_of(site) - row, right = polygons.col_of(site) - col;
    const Extent other(polygons, pixel);
    const float allowed = polygons.nms_threshold * fminf(extent.area, other.area) + SLACK;
    const float height = fminf(extent.bottom, other.bottom + down) - fmaxf(extent.top, other.top + down);
    const float width = fminf(extent.right, other.right + right) - fmaxf(extent.left, other.left + right);
    work += RAYS;
    if (height <= 0 || height * width <= allowed) return false;

    const auto vertex = [&](int ray) {
      const float2 own = polygons.vertex(ray, pixel);
      return make_float2(own.x + down, own.y + right);
    };
    float shared = 0;
    for (int ray = 0; ray < RAYS; ray++) {
      const Edge edge(vertex(ray), vertex((ray + 1) % RAYS));
      for (int own = 0; own < RAYS; own++) shared += area_under(edges[own], edge);
    }
    work += INTERSECTING_WORK;
    return shared > allowed;
  }

  METHOD bool holds_wanted(int site) const {
    const Extent box(polygons, polygons.pixel_of(site));
    const int y = polygons.row_of(site), x = polygons.col_of(site);
    return polygons.search.is_wanted(y + box.top, x + box.left, y + box.bottom + 1, x + box.right + 1);
  }

  METHOD bool is_near_rim() const {
    return polygons.search.is_near_rim(row + extent.top, col + extent.left, row + extent.bottom + 1,
                                       col + extent.right + 1, polygons.reach());
  }

  // A pixel is inside if an odd number of edges cross its row to the right of it.
  METHOD void paint(int site) const {
    const double* zoom = polygons.zoom;
    const double centre_y = polygons.drawn_row(site), centre_x = polygons.drawn_col(site);
    const int top = max((int)(centre_y + extent.top / zoom[0]), 0);
    const int left = max((int)(centre_x + extent.left / zoom[1]), 0);
    const int bottom = min((int)(centre_y + extent.bottom / zoom[0]) + 1, polygons.drawn_shape[0]);
    const int right = min((int)(centre_x + extent.right / zoom[1]) + 1, polygons.drawn_shape[1]);
    if (bottom <= top) return;
    const u64 rank = polygons.rank(site);
    for (int i = threadIdx.x; i < (bottom - top) * (right - left); i += THREADS) {
      const int y = top + i / (right - left), x = left + i % (right - left);
      const float down = (y - centre_y) * zoom[0], across = (x - centre_x) * zoom[1];
      bool is_inside = false;
      for (int ray = 0; ray < RAYS; ray++) {
        const Edge &from = edges[ray], &to = edges[(ray + 1) % RAYS];
        if ((from.y > down) != (to.y > down))
          is_inside ^= across < from.x + (down - from.y) * (to.x - from.x) / (to.y - from.y);
      }
      if (is_inside) atomicMax(polygons.painted + y * polygons.drawn_shape[1] + x, rank);
    }
  }
};

// Keeps and paints each nominee that no likelier polygon overlaps, and drops those that it overlaps.
// A block takes a nominee at a time. A state that another block changes meanwhile can only make it wait a round.
extern "C" __global__ void __launch_bounds__(THREADS) settle(const Polygons polygons) {
  const Search& search = polygons.search;
  Edge* edges = (Edge*)shared_memory();
  volatile u32& must_wait = *(u32*)(edges + RAYS);
  volatile u32& in_doubt = (&must_wait)[1];
  volatile u32* states = polygons.states;

  for (u32 number = blockIdx.x; number < polygons.counters->nominees[polygons.round % 2]; number += gridDim.x) {
    const int site = polygons.nominees[number], pixel = polygons.pixel_of(site);
    const u64 rank = polygons.rank(site);
    Nominee nominee(polygons, edges, site);
    __syncthreads();
    for (int ray = threadIdx.x; ray < RAYS; ray += THREADS)
      edges[ray] = Edge(polygons.vertex(ray, pixel), polygons.vertex((ray + 1) % RAYS, pixel));
    if (threadIdx.x == 0) {
      must_wait = states[site] != OPEN || *(volatile u64*)&polygons.counters->work > polygons.max_work;
      in_doubt = nominee.is_near_rim();
    }
    __syncthreads();

    if (!must_wait)
      nominee.for_near_sites([&](int other) {
        const u32 state = states[other];
        if (state == ABSENT || state == DROPPED || must_wait || polygons.rank(other) <= rank) return;
        if (nominee.overlaps(other)) (state == DROPPED_IN_DOUBT ? in_doubt : must_wait) = 1;
      });
    __syncthreads();

    if (!must_wait) {
      if (threadIdx.x == 0) states[site] = KEPT;
      if (threadIdx.x == 0 && in_doubt && nominee.holds_wanted(site)) search.outcome->is_cut = 1;
      nominee.for_near_sites([&](int other) {
        if (states[other] != OPEN || polygons.rank(other) >= rank || !nominee.overlaps(other)) return;
        states[other] = in_doubt ? DROPPED_IN_DOUBT : DROPPED;
        if (in_doubt && nominee.holds_wanted(other)) search.outcome->is_cut = 1;
      });
      if (nominee.extent.area >= polygons.min_area) nominee.paint(site);
    }
    if (threadIdx.x % 32 == 0) atomicAdd(&polygons.counters->work, 32 * nominee.work);  // A sample will do.
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) name_pixels(const Polygons polygons) {
  const Search& search = polygons.search;
  const int pixel = thread_number();
  if (pixel < polygons.drawn_pixels()) {
    const u64 rank = polygons.painted[pixel];
    search.seeds[pixel] = rank ? polygons.name((u32)rank) : 0;
  }
  if (pixel < polygons.site_count() && polygons.states[pixel] == OPEN) search.outcome->is_unfinished = 1;

  const Bounds& wanted = search.wanted;
  if (pixel == 0 &&
      search.is_near_rim<float>(wanted.start[0], wanted.start[1], wanted.stop[0], wanted.stop[1], polygons.reach()))
    search.outcome->is_cut = 1;
}
