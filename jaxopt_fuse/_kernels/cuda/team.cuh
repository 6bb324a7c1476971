// A team is the blocks that hold one copy of a step's weights between them, and that take some rows
// through all steps. Each of its first `Owners` blocks computes the rest of the step for `Groups`
// rows. The three kinds of team differ in how their blocks hand vectors to one another.
//
// In `exchange<Senders, Receivers, Pieces, Count, HasSpareBits>`, each of the first `Senders` blocks has `Pieces`
// pieces of `Count` vectors, which `from(piece, i)` gives. The first `Receivers` blocks divide evenly
// among the pieces, and each gets its piece from every sender, at `to(sender, i)`. Exchanges must go
// to and fro, so that what a block receives tells it that its last pieces have been read. With
// `HasSpareBits`, the lowest bit of a word of a vector may be lost.

template <int Blocks, int Owners, int Groups, int Size> struct Members {
  static constexpr int blocks = Blocks, owners = Owners, groups = Groups, size = Size;
  static constexpr int rows = Owners * Groups;
  int number = blockIdx.x / Blocks, rank = blockIdx.x % Blocks;
  FUNCTION bool is_owner() const { return rank < Owners; }
  FUNCTION int first_row() const { return rank % Owners * Groups; }
};

// The state of one exchange, which is made once in each use of some weights.
struct Channel {
  u64* counter;  // in shared memory
  int mail;      // its first word in the team's mailbox
  u32 round = 0;
};

#ifndef PATIENCE
#define PATIENCE 20000000000ull  // nanoseconds
#endif

// Waits for `is_done()`. If that takes too long, the launch ends in an error.
template <class Test> FUNCTION void wait_until(Test is_done) {
  u64 start = 0;
  for (u32 tries = 1; !is_done(); ++tries) {
    before_next_try();
    if (tries % 1024) continue;
    const u64 now = nanoseconds();
    if (!start) start = now;
    if (now - start > PATIENCE) __trap();
  }
}

template <int Groups, int Size> struct OneBlock : Members<1, 1, Groups, Size> {
  FUNCTION void open(Channel&) {}
  FUNCTION void meet() { __syncthreads(); }
  FUNCTION void part() {}
};

#if !defined(__CUDACC__) || __CUDA_ARCH__ >= 900
// The hardware starts the blocks of a cluster together, and they write to one another's shared memory.
template <int Blocks, int Owners, int Groups, int Size>
struct Cluster : Members<Blocks, Owners, Groups, Size> {
  FUNCTION void open(Channel& channel) {
    if (threadIdx.x == 0) start_counter(channel.counter);
  }
  FUNCTION void meet() { sync_cluster(); }
  FUNCTION void part() { sync_cluster(); }

  template <int Senders, int Receivers, int Pieces, int Count, bool HasSpareBits, class From, class To>
  FUNCTION void exchange(Channel& channel, From from, To to) {
    const int rank = this->rank;
    if (rank < Receivers && threadIdx.x == 0) expect_bytes(channel.counter, 16 * Senders * Count);
    UNROLL for (int first = 0; first < Receivers * Count; first += Size) {
      const u32 n = first + threadIdx.x, receiver = (n / Count + rank) % Receivers, i = n % Count;
      if (rank < Senders && (first + Size <= Receivers * Count || n < Receivers * Count))
        send(receiver, to(rank, i), channel.counter, from(receiver / (Receivers / Pieces), i));
    }
    if (rank < Receivers) wait_until([&] { return is_over(channel.counter, channel.round); });
    ++channel.round;
  }
};
#endif

// Any blocks, which share a mailbox of `Words` words in global memory that starts as zeros. The lowest
// bit of a word changes in each round, so a word that has arrived says so itself. Unless that bit can
// be spared, a word carries only four bytes.
template <int Blocks, int Owners, int Groups, int Size, int Words>
struct Scattered : Members<Blocks, Owners, Groups, Size> {
  u64* mailbox;

  // Blocks join teams in the order in which they start. So of those that are running, all but the
  // last few are in whole teams, which finish whatever else the card is doing.
  FUNCTION Scattered(u64* mail, u32& ticket) {
    if (threadIdx.x == 0) ticket = atomicAdd((u32*)mail, 1u);
    __syncthreads();
    this->number = ticket / Blocks;
    this->rank = ticket % Blocks;
    mailbox = mail + 16 + (u64)this->number * Words;
  }
  FUNCTION void open(Channel&) {}
  FUNCTION void meet() { __syncthreads(); }
  FUNCTION void part() {}

  template <int Senders, int Receivers, int Pieces, int Count, bool HasSpareBits, class From, class To>
  FUNCTION void exchange(Channel& channel, From from, To to) {
    const int rank = this->rank;
    const u32 stamp = ++channel.round & 1;
    // The parts of a vector lie apart, so that a warp reads and writes whole sectors.
    constexpr int parts = HasSpareBits ? 1 : 2;
    const auto slot = [&](u32 sender, u32 piece, u32 i, int part) {
      return mailbox + channel.mail + 2 * (((sender * Pieces + piece) * parts + part) * Count + i);
    };
    UNROLL for (int first = 0; first < Pieces * Count; first += Size) {
      const u32 n = first + threadIdx.x;
      if (rank >= Senders || n >= Pieces * Count) break;
      const Vector x = from(n / Count, n % Count);
      const auto word = [&](int w) {
        return HasSpareBits ? (u64)x.words[2 * w + 1] << 32 | x.words[2 * w] & ~1u | stamp : (u64)x.words[w] << 32 | stamp;
      };
      UNROLL for (int part = 0; part < parts; ++part)
        publish(slot(rank, n / Count, n % Count, part), word(2 * part), word(2 * part + 1));
    }
    if (rank >= Receivers) return;
    constexpr int total = Senders * Count, each = (total + Size - 1) / Size, batch = each < 4 ? each : 4;
    UNROLL for (int first = 0; first < each; first += batch) {
      u64 words[batch][2 * parts];
      const auto nth = [&](int k) { return minimum<u32>((first + k) * Size + threadIdx.x, total - 1); };
      wait_until([&] {
        u32 late = 0;
        UNROLL for (int k = 0; k < batch && first + k < each; ++k)
          UNROLL for (int part = 0; part < parts; ++part)
            peek(slot(nth(k) / Count, rank / (Receivers / Pieces), nth(k) % Count, part),
                 words[k][2 * part], words[k][2 * part + 1]);
        UNROLL for (int k = 0; k < batch && first + k < each; ++k)
          UNROLL for (int w = 0; w < 2 * parts; ++w) late |= words[k][w] ^ stamp;
        return late % 2 == 0;
      });
      UNROLL for (int k = 0; k < batch && first + k < each; ++k) {
        Vector x;
        UNROLL for (int w = 0; w < 4; ++w)
          x.words[w] = HasSpareBits ? (words[k][w / 2] & ~1ull) >> w % 2 * 32 : words[k][w % (2 * parts)] >> 32;
        *to(nth(k) / Count, nth(k) % Count) = x;
      }
    }
    __syncthreads();
  }
};
