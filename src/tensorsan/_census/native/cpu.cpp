// Walks a plan's rows, on several threads when they are many, and feeds them to the CPU kernel.
#include "cpu.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <system_error>
#include <thread>

#include "cpu_kernel.h"

namespace tensorsan {
namespace {

constexpr u64 kBufferBytes = 8192;
// Shorter rows are gathered: a call of the kernel would cost more than copying them.
constexpr u64 kDirectBytes = 1024;
// Starting a thread takes about as long as reading a tenth of this.
constexpr u64 kBytesPerThread = 4 << 20;
constexpr u64 kShareBytes = 2 << 20;
static_assert(kShareBytes >= kBeyondL2Bytes, "a thread's share must be long enough to be prefetched to L2");

struct Build {
    const char* name;
    InstructionSet set;
    CpuKernel* kernel;
};

std::vector<Build> detect_instruction_sets() {
    std::vector<Build> sets;
#ifdef TENSORSAN_X86
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        sets.push_back({"avx512", InstructionSet::avx512, avx512::tally});
    if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", InstructionSet::avx2, avx2::tally});
#endif
    sets.push_back({"baseline", InstructionSet::baseline, baseline::tally});
    return sets;
}

const std::vector<Build> supported = detect_instruction_sets();
std::atomic<const Build*> in_use{&supported.front()};
std::atomic<unsigned> max_threads{0};

template <int bytes>
void copy_strided(u8* to, const u8* from, i64 stride, u64 count) {
    for (u64 i = 0; i < count; ++i) std::memcpy(to + i * bytes, from + i64(i) * stride, bytes);
}

// Spreads `groups` runs of `values` packed values, each filling whole bytes, to a byte a value.
template <int width, int values>
void unpack_groups(u8* __restrict to, const u8* __restrict from, u64 groups) {
    constexpr int bytes = width * values / 8;
    for (u64 group = 0; group < groups; ++group) {
        u32 bits = 0;
        for (int i = 0; i < bytes; ++i) bits |= u32(from[group * bytes + i]) << 8 * i;
        for (int i = 0; i < values; ++i) to[group * values + i] = u8(bits >> width * i & low_bits(width));
    }
}

template <class Lane>
void swap_bytes(u8* data, u64 bytes) {
    for (u64 at = 0; at < bytes; at += sizeof(Lane)) {
        Lane lane;
        std::memcpy(&lane, data + at, sizeof lane);
        lane = Lane(__builtin_bswap64(lane) >> (64 - 8 * sizeof lane));
        std::memcpy(data + at, &lane, sizeof lane);
    }
}

class Walker final : Locator {
  public:
    u64 words[kFields] = {};

    explicit Walker(const Plan& plan)
        : plan_(plan),
          layout_(plan.layout),
          encoding_(plan.summary.code),
          lane_bytes_(u64(encoding_.width + 7) / 8),
          value_bytes_(lane_bytes_ * u64(encoding_.parts)),
          side_by_side_(layout_.step == encoding_.value_bits() && !encoding_.packed) {}

    // Counts the positions [position, end).
    void walk(u64 position, u64 end) {
        for (u64 number = position / layout_.length; position < end; position = ++number * layout_.length) {
            const Row row = layout_.row(plan_.address, number);
            const i64 row_position = i64(number * layout_.length);
            const i64 first = std::max(row.begin, i64(position) - row_position);
            const i64 last = std::min(row.end, i64(end) - row_position);
            if (!row.base) words[kFirst] = kNullPointer;
            else if (first < last)
                read(row.base, row.start + first * layout_.step, u64(last - first), u64(row_position + first));
        }
        flush();
    }

  private:
    void read(const u8* base, i64 bit, u64 count, u64 position) {
        if (side_by_side_ && !encoding_.swapped && (layout_.rows == 1 || count * value_bytes_ >= kDirectBytes))
            return tally(base + (bit >> 3), count, position);
        if (position != buffer_position_ + buffered_) flush();
        while (count) {
            if (!buffered_) buffer_position_ = position;
            const u64 taken = std::min(count, capacity_ - buffered_);
            gather(buffer_ + buffered_ * value_bytes_, base, bit, taken);
            buffered_ += taken, position += taken, count -= taken, bit += i64(taken) * layout_.step;
            if (buffered_ == capacity_) flush();
        }
    }

    void gather(u8* to, const u8* base, i64 bit, u64 count) const {
        if (encoding_.packed) return unpack(to, base, bit, count);
        const u8* from = base + (bit >> 3);
        if (side_by_side_) return void(std::memcpy(to, from, count * value_bytes_));
        switch (value_bytes_) {
            case 1: return copy_strided<1>(to, from, layout_.step / 8, count);
            case 2: return copy_strided<2>(to, from, layout_.step / 8, count);
            case 4: return copy_strided<4>(to, from, layout_.step / 8, count);
            case 8: return copy_strided<8>(to, from, layout_.step / 8, count);
            default: return copy_strided<16>(to, from, layout_.step / 8, count);
        }
    }

    void unpack(u8* to, const u8* base, i64 bit, u64 count) const {
        const int width = encoding_.width;
        u64 done = 0;
        if (layout_.step == width && bit % 8 == 0 && (width == 4 || width == 6)) {
            done = count / 4 * 4;
            if (width == 4) unpack_groups<4, 2>(to, base + bit / 8, done / 2);
            else unpack_groups<6, 4>(to, base + bit / 8, done / 4);
        }
        for (; done < count; ++done) to[done] = u8(read_packed(base, bit + i64(done) * layout_.step, width));
    }

    void flush() {
        if (!buffered_) return;
        if (encoding_.swapped && lane_bytes_ > 1)
            (lane_bytes_ == 2   ? swap_bytes<u16>
             : lane_bytes_ == 4 ? swap_bytes<u32>
                                : swap_bytes<u64>)(buffer_, buffered_ * value_bytes_);
        tally(buffer_, buffered_, buffer_position_);
        buffered_ = 0;
    }

    void tally(const u8* data, u64 count, u64 position) {
        data_ = data, data_position_ = position;
        in_use.load(std::memory_order_relaxed)->kernel(encoding_, data, count * value_bytes_, words, *this);
    }

    void search(u64 first_byte, u64 bytes) override {
        const u64 end = (first_byte + bytes) / value_bytes_;
        const u64 extent = layout_.ordered ? ~0ull : plan_.axes[0].extent.value;
        const i64 weight = layout_.ordered ? 1 : plan_.axes[0].weight;
        // Indices are monotonic along the innermost axis: search each run of it from its low end, and only as long
        // as it could beat the best so far.
        for (u64 run = first_byte / value_bytes_, count; run < end; run += count) {
            count = std::min(end - run, extent - (data_position_ + run) % extent);
            u64 value = weight > 0 ? run : run + count - 1;
            u64 index = layout_.index(data_position_ + value);
            for (u64 left = count; left && kMaxSize - index > words[kFirst]; --left) {
                if (is_bad(data_ + value * value_bytes_)) words[kFirst] = kMaxSize - index;
                value = weight > 0 ? value + 1 : value - 1;
                index += u64(std::abs(weight));
            }
        }
    }

    bool is_bad(const u8* value) const {
        for (u64 part = 0; part < value_bytes_; part += lane_bytes_) {
            u64 pattern = 0;
            for (u64 byte = 0; byte < lane_bytes_; ++byte) pattern |= u64(value[part + byte]) << 8 * byte;
            if (encoding_.is_bad(pattern)) return true;
        }
        return false;
    }

    const Plan& plan_;
    const Layout& layout_;
    const Encoding encoding_;
    const u64 lane_bytes_, value_bytes_, capacity_ = kBufferBytes / value_bytes_;
    const bool side_by_side_;
    const u8* data_ = nullptr;
    u64 data_position_ = 0, buffer_position_ = 0, buffered_ = 0;
    alignas(64) u8 buffer_[kBufferBytes];
};

void count_in_parallel(const Plan& plan, u64 positions, u64 share, unsigned threads, u64* words) {
    std::atomic<u64> next{0}, merged[kFields] = {};
    run_on_threads(threads, [&] {
        Walker walker(plan);
        for (u64 begin; (begin = next.fetch_add(share)) < positions;)
            walker.walk(begin, std::min(begin + share, positions));
        for (int field = 0; field < kPeak; ++field) merged[field] += walker.words[field];
        for (int field : {kPeak, kFirst})
            for (u64 seen = merged[field]; seen < walker.words[field];)
                merged[field].compare_exchange_weak(seen, walker.words[field]);
    });
    std::copy(merged, merged + kFields, words);
}

}  // namespace

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the kernels assume a little-endian machine");

Counts count_on_cpu(const Plan& plan) {
    Walker walker(plan);
    const u64 positions = plan.layout.rows * plan.layout.length;
    const u64 share = kShareBytes * 8 / u64(Encoding(plan.summary.code).value_bits());
    const u64 worthwhile = positions / share / (kBytesPerThread / kShareBytes);
    const unsigned threads = worthwhile < 2 ? 1 : unsigned(std::min<u64>(worthwhile, thread_limit()));
    if (threads > 1) count_in_parallel(plan, positions, share, threads, walker.words);
    else if (positions) walker.walk(0, positions);
    return plan.summary.counts(walker.words);
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Build& build : supported) names.push_back(build.name);
    return names;
}

void use_instruction_set(const std::string& name) {
    for (const Build& build : supported)
        if (name == build.name) return in_use.store(&build);
    throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

InstructionSet instruction_set() { return in_use.load(std::memory_order_relaxed)->set; }

void run_on_threads(unsigned threads, const std::function<void()>& work) {
    std::vector<std::thread> helpers;
    helpers.reserve(threads);
    try {
        while (helpers.size() + 1 < threads) helpers.emplace_back(work);
    } catch (const std::system_error&) {
        // Out of threads: those that did start take all the shares.
    }
    work();
    for (std::thread& helper : helpers) helper.join();
}

void limit_threads(unsigned count) { max_threads = count; }

unsigned thread_limit() {
    if (max_threads) return max_threads;
#ifdef __linux__
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) return unsigned(CPU_COUNT(&cores));
#endif
    return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace tensorsan
