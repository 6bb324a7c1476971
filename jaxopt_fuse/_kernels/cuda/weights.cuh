// Weights that stay in the registers and shared memory of a team for the whole loop.

#include "team.cuh"

// The ways to multiply. All sum in float32.
struct Exact {
  using Stored = float;
  static constexpr bool has_mma = false;
  static FUNCTION float stored(float x) { return x; }
};
#if !defined(__CUDACC__) || __CUDA_ARCH__ >= 800
#define FORMAT(Name, Type, name) \
  struct Name { \
    using Stored = Type; \
    static constexpr bool has_mma = true; \
    static FUNCTION Type stored(float x) { return to_##name(x); } \
    static FUNCTION void mma(float (&sums)[4], Vector a, u32 b0, u32 b1) { mma_##name(sums, a, b0, b1); } \
  };
FORMAT(BFloat16, u16, bf16)
FORMAT(Float16, u16, f16)
FORMAT(TensorFloat32, float, tf32)
#endif

// `Heads` matrices of `Depth` by `Columns`, side by side. They are cut into tiles of 16 columns, and
// those into chunks that are 64 bytes deep. A warp has `Chunks` chunks of each of `Tiles` tiles, the
// first `Held` in registers. `WarpsDown` warps and `BlocksDown` blocks share the depth.
//
// The owner of a row `put`s its elements, all threads `multiply`, and the owner `get`s the results.
template <class Team, class Format, int Heads, int Depth, int Columns,
          int BlocksDown, int WarpsDown, int Tiles, int Chunks, int Held>
struct Weights {
  using Stored = typename Format::Stored;
  static constexpr bool is_shared = Team::blocks > 1;
  static constexpr int rows = Team::rows, groups = Team::groups, owners = Team::owners;
  static constexpr int blocks_across = Team::blocks / BlocksDown, warps_across = Team::size / 32 / WarpsDown;
  static constexpr int per_word = 4 / sizeof(Stored), per_vector = 4 * per_word;
  static constexpr int warps_per_head = (Columns + 16 * Tiles - 1) / (16 * Tiles);
  // A block's share: its columns, and the vectors that it needs of one head and of one row.
  static constexpr int width = 16 * Tiles * warps_across, slice = 4 * Chunks * WarpsDown, span = Heads * slice;

  // The padding keeps the rows that a warp touches at once in different banks.
  struct Buffers {
    Vector operands[rows][span | 4];
    alignas(16) float sums[WarpsDown][rows][width + 4];
    Vector outbox[is_shared ? groups * BlocksDown * span : 1];
    alignas(16) float inbox[is_shared ? groups * Team::blocks * width : 4];
    Vector weights[Held < Chunks ? (Chunks - Held) * Tiles * 2 * Team::size : 1];
    u64 counters[2];
  };

  Team& team;
  Buffers& buffers;
  Channel outward, inward;
  Vector held[Held ? Held : 1][Tiles][2];
  const int warp = threadIdx.x / 32, eighth = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int across = warp % warps_across, down = warp / warps_across;
  const int place = team.rank % blocks_across * warps_across + across;  // among all warps across
  const int head = minimum(place / warps_per_head, Heads - 1);

  // `weight(head, k, n)` is an element. The exchanges use the team's mailbox from word `mail` on.
  template <class Weight> FUNCTION Weights(Team& team, Buffers& buffers, int mail, Weight weight)
      : team(team), buffers(buffers), outward{buffers.counters, mail},
        inward{buffers.counters + 1, mail + 4 * rows * BlocksDown * span} {
    team.open(outward);
    team.open(inward);
    for (int i = threadIdx.x; i < (int)((char*)buffers.weights - (char*)&buffers) / 16; i += Team::size)
      ((Vector*)&buffers)[i] = {};
    UNROLL for (int chunk = 0; chunk < Held; ++chunk)
      UNROLL for (int n = 0; n < 2 * Tiles; ++n) held[chunk][n / 2][n % 2] = fragment(weight, chunk, n / 2, n % 2);
    for (int chunk = Held; chunk < Chunks; ++chunk)
      UNROLL for (int n = 0; n < 2 * Tiles; ++n) overflow(chunk, n / 2, n % 2) = fragment(weight, chunk, n / 2, n % 2);
  }

  FUNCTION void put(int group, int head, u32 k, float x) {
    constexpr u32 deep = slice * per_vector;
    Vector* row = is_shared ? &buffers.outbox[(k / deep * groups + group) * span] : buffers.operands[group];
    ((Stored*)row)[head * deep + (BlocksDown > 1 ? k % deep : k)] = Format::stored(x);
  }

  FUNCTION void multiply() {
    __syncthreads();
    if constexpr (is_shared)
      team.template exchange<owners, Team::blocks, BlocksDown, groups * span, Format::has_mma && per_word == 1>(
          outward, [&](u32 piece, u32 i) { return buffers.outbox[piece * groups * span + i]; },
          [&](u32 sender, u32 i) { return &buffers.operands[sender * groups + i / span][i % span]; });
    if constexpr (Format::has_mma) multiply_by_warps();
    else multiply_by_threads();
    __syncthreads();
    if constexpr (is_shared)
      team.template exchange<Team::blocks, owners, owners, groups * width / 4, Format::has_mma>(
          inward, [&](u32 owner, u32 i) { return four_sums(owner * groups + i / (width / 4), i % (width / 4)); },
          [&](u32 sender, u32 i) {
            return (Vector*)buffers.inbox + (i / (width / 4) * Team::blocks + sender) * (width / 4) + i % (width / 4);
          });
  }

  FUNCTION float get(int group, int head, int n) const {
    const int column = head * warps_per_head * 16 * Tiles + n;
    const auto share = [&](int i) {
      return is_shared ? buffers.inbox[(group * Team::blocks + i * blocks_across) * width + column]
                       : buffers.sums[i][group][column];
    };
    float sum = share(0);
    UNROLL for (int i = 1; i < (is_shared ? BlocksDown : WarpsDown); ++i) sum += share(i);
    return sum;
  }

 private:
  // A thread has one vector of the depth of each chunk, for two columns that are 8 apart. Half of
  // both is the first operand of one `mma`, which takes the depth in another order, as a sum may.
  template <class Weight> FUNCTION Vector fragment(Weight weight, int chunk, int tile, int half) const {
    const int first = team.rank / blocks_across * slice + (down * Chunks + chunk) * 4 + quarter;
    constexpr bool is_deep_enough = BlocksDown * slice * per_vector == Depth;
    constexpr bool is_wide_enough = blocks_across * width == Heads * Columns;
    Stored parts[4][per_word];
    UNROLL for (int word = 0; word < 4; ++word)
      UNROLL for (int i = 0; i < per_word; ++i) {
        const int k = first * per_vector + (2 * half + word / 2) * per_word + i;
        const int n = ((place - head * warps_per_head) * Tiles + tile) * 16 + word % 2 * 8 + eighth;
        const bool is_there = (is_deep_enough || k < Depth) && (is_wide_enough || n < Columns);
        parts[word][i] = Format::stored(is_there ? weight(head, k, n) : 0.0f);
      }
    return bits_as<Vector>(parts);
  }

  FUNCTION Vector& overflow(int chunk, int tile, int half) const {
    return buffers.weights[(((chunk - Held) * Tiles + tile) * 2 + half) * Team::size + threadIdx.x];
  }
  FUNCTION Vector piece(int chunk, int tile, int half) const {
    return chunk < Held ? held[chunk < Held ? chunk : 0][tile][half] : overflow(chunk, tile, half);
  }
  FUNCTION Vector operand(int row, int chunk) const {
    return buffers.operands[row][head * slice + (down * Chunks + chunk) * 4 + quarter];
  }
  FUNCTION float& sum(int row, int tile, int half) const {
    return buffers.sums[down][row][(across * Tiles + tile) * 16 + half * 8 + eighth];
  }

  // Eight rows at a time. With few tiles, two chains of sums hide each other's latency.
  FUNCTION void multiply_by_warps() {
    constexpr int chains = Tiles < 4 ? 2 : 1;
    UNROLL for (int first = 0; first < rows; first += 8) {
      float sums[chains][Tiles][4] = {};
      UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) {
        const Vector x = operand(minimum(first + eighth, rows - 1), chunk);
        UNROLL for (int half = 0; half < 2; ++half)
          UNROLL for (int tile = 0; tile < Tiles; ++tile)
            Format::mma(sums[half % chains][tile], piece(chunk, tile, half), x.words[2 * half], x.words[2 * half + 1]);
      }
      UNROLL for (int tile = 0; tile < Tiles; ++tile)
        UNROLL for (int i = 0; i < 4; ++i)
          if (const int row = first + 2 * quarter + i % 2; row < rows && first + i % 2 < rows)
            sum(row, tile, i / 2) = chains > 1 ? sums[0][tile][i] + sums[chains - 1][tile][i] : sums[0][tile][i];
    }
  }

  // The four threads of a column then add up their sums, and each keeps half of them.
  FUNCTION void multiply_by_threads() {
    UNROLL for (int row = 0; row < rows; ++row) {
      float sums[Tiles][2] = {};
      UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) {
        const Vector x = operand(row, chunk);
        UNROLL for (int n = 0; n < 2 * Tiles; ++n) {
          const Vector w = piece(chunk, n / 2, n % 2);
          UNROLL for (int i = 0; i < 4; ++i)
            sums[n / 2][i % 2] += bits_as<float>(w.words[i]) * bits_as<float>(x.words[n % 2 * 2 + i / 2]);
        }
      }
      UNROLL for (int tile = 0; tile < Tiles; ++tile) {
        const int half = quarter % 2;
        const float kept = half ? sums[tile][1] : sums[tile][0], given = half ? sums[tile][0] : sums[tile][1];
        const float two = kept + exchanged(given, 1), four = two + exchanged(two, 2);
        if (quarter < 2) sum(row, tile, half) = four;
      }
    }
  }

  FUNCTION Vector four_sums(int row, int vector) const {
    struct alignas(16) Four { float x[4]; };
    Four total = ((Four*)buffers.sums[0][row])[vector];
    UNROLL for (int i = 1; i < WarpsDown; ++i) {
      const Four more = ((Four*)buffers.sums[i][row])[vector];
      UNROLL for (int j = 0; j < 4; ++j) total.x[j] += more.x[j];
    }
    return bits_as<Vector>(total);
  }
};
