#include "queue.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <thread>

namespace tensorsan {
namespace {

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
    int id;
    alignas(8) int value[16];
};
struct LaunchConfig {
    u32 grid[3], block[3], shared_bytes;
    void* stream;
    const LaunchAttribute* attributes;
    u32 attribute_count;
};
constexpr LaunchAttribute kProgrammaticStreamSerialization{6, {1}};

// Measured on an H100, where one wave is best up to about 500 MB.
constexpr u64 kMostWaves = 16, kFewestTilesInWaves = 4, kMostTilesInOneWave = 80;

constexpr size_t kEntryWords = sizeof(Entry) / 8;

u64 div_up(u64 a, u64 b) { return (a + b - 1) / b; }

// The unit of the strides means nothing to a kernel.
u64 kernel_format(const Job& job) { return job.summary.code & low_bits(32); }

// Calls `visit(jobs, count, variant)` for each launch: one for each format, unless its table overflows.
template <class Visit>
void for_each_launch(const Job* jobs, size_t count, const Target& target, Visit visit) {
    auto emit = [&](const Job* const* group, size_t size, size_t words) {
        const bool single = size == 1 && group[0]->layout.empty() && target.watch == Watch::none && !target.alarm.flag;
        visit(group, size,
              target.in_graph        ? Variant::graph_table
              : single               ? Variant::single
              : words <= kShortTable ? Variant::short_table
                                     : Variant::long_table);
    };
    if (count == 1) return jobs->tiles ? emit(&jobs, 1, kEntryWords + jobs->layout.size()) : void();
    std::vector<const Job*> sorted;
    for (size_t i = 0; i < count; ++i)
        if (jobs[i].tiles) sorted.push_back(jobs + i);
    std::stable_sort(sorted.begin(), sorted.end(),
                     [](auto a, auto b) { return kernel_format(*a) < kernel_format(*b); });
    for (size_t begin = 0, end = 0; begin < sorted.size(); begin = end) {
        size_t words = 0;
        for (; end < sorted.size() && kernel_format(*sorted[end]) == kernel_format(*sorted[begin]); ++end) {
            const bool shared = end > begin && sorted[end]->layout == sorted[end - 1]->layout;
            const size_t needed = kEntryWords + (shared ? 0 : sorted[end]->layout.size());
            if (words + needed > size_t(target.in_graph ? kGraphTable : kLongTable)) break;
            words += needed;
        }
        emit(&sorted[begin], end - begin, words);
    }
}

void fill(Result& result, u64 word) { std::fill_n(result.words, kFields, word); }

bool read(const Result& result, u64* words) {
    std::copy_n(result.words, kFields, words);
    return std::find(words, words + kFields, kPending) == words + kFields;
}

double bound_of(const Counts& counts) { return counts.first_bad == -1 ? counts.max_abs : HUGE_VAL; }

}  // namespace

Job::Job(const Plan& plan) : address(plan.address), length(plan.layout.length), tiles(0), summary(plan.summary) {
    if (!summary.size) return;
    const Encoding encoding(summary.code);
    const bool one_row = plan.layout.is_one_row(encoding);
    // Rows that all begin at the same place in a vector need no room for the worst skew.
    bool rows_agree = !plan.layout.indirect;
    for (int i = plan.layout.row_axes; i < plan.layout.axis_count; ++i) rows_agree &= plan.axes[i].stride % 128 == 0;
    u64 room = 0;
    if (plan.layout.step == encoding.value_bits())
        room = u64(rows_agree ? skew(encoding, address, plan.layout.start) : vector_values(encoding) - 1);
    const u64 row_threads = threads_for(encoding, length + room);
    tiles = div_up(row_threads * plan.layout.rows, kThreads);
    if (tiles >> 31) throw std::invalid_argument("the shape overflows: it has too many rows for one launch");
    if (one_row && plan.layout.ordered && plan.layout.start == 0) return;

    Layout header = plan.layout;
    header.row_threads = {row_threads, ~0ull / row_threads};
    layout.resize((sizeof header + header.axis_count * sizeof(Axis)) / 8);
    std::memcpy(layout.data(), &header, sizeof header);
    std::memcpy(layout.data() + sizeof header / 8, plan.axes, header.axis_count * sizeof(Axis));
}

// A thread may have no context, or another device's.
class Gpu::CurrentContext {
  public:
    explicit CurrentContext(const Gpu& gpu) : driver_(gpu.driver_) {
        void* current = nullptr;
        driver_.get_context(&current);
        if (current == gpu.context_) return;
        if (const int status = driver_.push_context(gpu.context_)) driver_.fail("cuCtxPushCurrent", status);
        pushed_ = true;
    }
    ~CurrentContext() {
        void* popped;
        if (pushed_) driver_.pop_context(&popped);
    }

  private:
    const Driver& driver_;
    bool pushed_ = false;
};

Gpu::Gpu(Driver driver, void* context, u32 multiprocessors, bool overlaps)
    : driver_(std::move(driver)),
      context_(context),
      resident_blocks_(kResidentBlocks * multiprocessors),
      overlaps_launches_(overlaps) {}

bool Gpu::is_capturing(void* stream) {
    if (!stream) return false;  // the default stream cannot be captured
    const CurrentContext current(*this);
    int capturing = 0;
    if (const int status = driver_.is_capturing(stream, &capturing)) driver_.fail("cuStreamIsCapturing", status);
    return capturing;
}

void* Gpu::kernel(u64 code, Variant variant) {
    const u64 key = code << 3 | u64(variant);
    if (const auto found = kernels_.find(key); found != kernels_.end()) return found->second;
    void* loaded = driver_.load_kernel(code, variant);
    return kernels_[key] = loaded;
}

void Gpu::prepare(const Job* jobs, size_t count, const Target& target) {
    for_each_launch(jobs, count, target,
                    [&](auto group, size_t, Variant variant) { kernel(kernel_format(**group), variant); });
}

void Gpu::start(u64 code, Variant variant, u64 blocks, void* stream, void* argument) {
    const LaunchConfig config{{u32(blocks), 1, 1}, {kThreads, 1, 1}, 0, stream, &kProgrammaticStreamSerialization,
                              overlaps_launches_};
    if (const int status = driver_.launch(&config, kernel(code, variant), &argument, nullptr))
        driver_.fail("cuLaunchKernelEx", status);
}

void Gpu::launch_alone(u64 code, Variant variant, u64 blocks, void* stream, void* argument) {
    const CurrentContext current(*this);
    start(code, variant, blocks, stream, argument);
}

// One wave of blocks is the cheapest to start, to merge and to skip. More waves even out the end of a long read.
u64 Gpu::tiles_per_block(u64 tiles, bool one_tensor, const Proof& proof) const {
    // Merging blocks takes longer than reading a few tiles.
    if (one_tensor && tiles <= 3) return tiles;
    const u64 in_one_wave = div_up(tiles, resident_blocks_);
    const u64 in_many = std::max<u64>(div_up(in_one_wave, kMostWaves), std::min<u64>(in_one_wave, kFewestTilesInWaves));
    const bool one_wave = proof.a || proof.b || (one_tensor && in_one_wave <= kMostTilesInOneWave);
    return std::min(one_wave ? in_one_wave : in_many, kMaxTilesPerBlock);
}

void Gpu::launch(const Job* jobs, size_t count, void* stream, const Target& target, const Proof& proof) {
    const CurrentContext current(*this);
    for_each_launch(jobs, count, target, [&](const Job* const* group, size_t size, Variant variant) {
        if (variant != Variant::single) return launch_table(group, size, variant, stream, target, proof);
        const Job& job = **group;
        Single single{job.address, job.length, target.slots + job.slot, static_cast<Result*>(target.results) + job.slot,
                      proof};
        start(kernel_format(job), variant, div_up(job.tiles, tiles_per_block(job.tiles, true, proof)), stream, &single);
    });
}

void Gpu::launch_table(const Job* const* jobs, size_t count, Variant variant, void* stream, const Target& target,
                       const Proof& proof) {
    Table<kLongTable> table;  // a short table is the start of a long one
    table.slots = target.slots, table.results = target.results, table.alarm = target.alarm, table.watch = target.watch;
    table.count = u32(count), table.proof = proof;
    u64 tiles = 0, blocks = 0;
    for (size_t i = 0; i < count; ++i) tiles += jobs[i]->tiles;
    const u64 each = tiles_per_block(tiles, count == 1, proof);
    size_t used = count * kEntryWords, layout = 0;
    for (size_t i = 0; i < count; ++i) {
        const Job& job = *jobs[i];
        if (i == 0 || job.layout != jobs[i - 1]->layout) {
            layout = job.layout.empty() ? 0 : used;
            std::copy(job.layout.begin(), job.layout.end(), table.words + used);
            used += job.layout.size();
        }
        blocks += div_up(job.tiles, each);
        const Entry entry{job.address, job.length, u32(blocks), job.slot, u16(layout)};
        std::memcpy(table.words + i * kEntryWords, &entry, sizeof entry);
    }
    start(kernel_format(**jobs), variant, blocks, stream, &table);
}

Queue::Queue(Gpu& gpu, Memory memory) : gpu_(gpu), memory_(memory), tickets_(kSlots) {}

std::optional<Counts> Queue::peek(u64 ticket) const {
    u64 words[kFields];
    if (!read(result(ticket), words)) return std::nullopt;
    if (words[kNonzero] != kProved) return tickets_[ticket % kSlots].summary.counts(words);
    double bound;
    std::memcpy(&bound, &words[kPeak], sizeof bound);
    return Counts{0, 0, 0, -1, -1, -1, bound, -1};
}

std::optional<Counts> Queue::take_one() {
    const std::optional<Counts> counts = taken_ < next_ ? peek(taken_) : std::nullopt;
    if (counts) tickets_[taken_++ % kSlots].bound = bound_of(*counts);
    return counts;
}

// Finds a ticket's bound: here if its census has finished, else where the device will have left it.
bool Queue::resolve(i64 ticket, void* stream, const double*& on_device, double& known) const {
    if (ticket < 0) return true;
    if (u64(ticket) >= next_ || next_ - u64(ticket) > kCapacity) return false;
    const Ticket& source = tickets_[u64(ticket) % kSlots];
    if (u64(ticket) < taken_) known = source.bound;
    else if (const auto counts = peek(u64(ticket))) known = bound_of(*counts);
    else if (source.stream == stream) on_device = &memory_.slots[u64(ticket) % kSlots].bound;
    else return false;
    return true;
}

// Folds what the host already knows into the coefficients. A claim that cannot be tested gets a limit of zero.
Proof Queue::make_proof(const Claim& claim, u64 code, void* stream) const {
    Proof proof{nullptr, nullptr, claim.constant, claim.per_a, claim.per_b, claim.per_ab, 0};
    double a = 0, b = 0;
    if (!(claim.constant >= 0 && claim.per_a >= 0 && claim.per_b >= 0 && claim.per_ab >= 0)) return {};
    if (!resolve(claim.ticket_a, stream, proof.a, a) || !resolve(claim.ticket_b, stream, proof.b, b)) return {};
    proof.constant = proof.bound(a, b);
    proof.per_a += claim.per_ab * b;
    proof.per_b += claim.per_ab * a;
    proof.limit = Encoding(code).value(Encoding(code).max_finite()) / 4;
    return proof.constant < proof.limit ? proof : Proof{};
}

u64 Queue::put(Job* jobs, size_t count, void* stream, const Claim* claim, Alarm alarm) {
    const Target target{memory_.slots, memory_.results, Watch::none, alarm};
    gpu_.prepare(jobs, count, target);
    if (broken_) throw std::runtime_error("the queue cannot be used after a failed launch");
    if (outstanding() + count > kCapacity) throw std::overflow_error("the queue is full: take results first");
    if (gpu_.is_capturing(stream))
        throw std::runtime_error("a census cannot be queued while its stream is being captured");
    const Proof proof = claim && jobs->tiles ? make_proof(*claim, jobs->summary.code, stream) : Proof{};
    for (size_t i = 0; i < count; ++i) {
        jobs[i].slot = u16((next_ + i) % kSlots);
        tickets_[jobs[i].slot] = {jobs[i].summary, stream, 0};
        fill(result(next_ + i), jobs[i].tiles ? kPending : 0);
    }
    if (proof.limit && !proof.a && !proof.b) {
        u64 bound;
        std::memcpy(&bound, &proof.constant, sizeof bound);
        fill(result(next_), bound);
        result(next_).words[kNonzero] = kProved;
    } else {
        // If only some of several launches start, they write to slots that no ticket owns.
        broken_ = count > 1;
        gpu_.launch(jobs, count, stream, target, proof);
        broken_ = false;
    }
    next_ += count;
    return next_ - count;
}

bool Queue::wait(double seconds, const std::function<void()>& unlock) const {
    using namespace std::chrono;
    const auto began = steady_clock::now();
    bool locked = true;
    u64 words[kFields];
    for (u64 ticket = taken_, end = next_; ticket < end; ++ticket) {
        while (!read(result(ticket), words)) {
            const auto waited = steady_clock::now() - began;
            if (waited > duration<double>(seconds)) return false;
            if (waited < 20us) continue;
            if (locked) unlock();
            locked = false;
            std::this_thread::yield();
        }
    }
    return true;
}

std::optional<u64> Watches::put(Job* jobs, size_t count, void* stream, Watch watch) {
    const Target target{memory_.slots, memory_.results, watch};
    gpu_.prepare(jobs, count, target);
    const u64 first = seen_.size();
    if (first + count > kCapacity) return std::nullopt;
    for (size_t i = 0; i < count; ++i) {
        jobs[i].slot = u16(first + i);
        seen_.push_back({jobs[i].summary, 0, 0});
        Replays& replays = static_cast<Replays*>(memory_.results)[first + i];
        fill(replays.latest, kPending);
        fill(replays.first_fault, kPending);
        replays.replays = 0, replays.faults = 0;
    }
    gpu_.launch(jobs, count, stream, target);
    return first;
}

std::vector<Watches::News> Watches::news() {
    std::vector<News> news;
    for (u64 watch = 0; watch < seen_.size(); ++watch) {
        Seen& seen = seen_[watch];
        Replays& now = static_cast<Replays*>(memory_.results)[watch];
        const u32 replays = now.replays - seen.replays, faults = now.faults - seen.faults;
        u64 words[kFields];
        // A replay that another thread has just begun may be half written. It is news for the next call.
        if (!(replays || faults)) continue;
        if (!(faults && read(now.first_fault, words)) && !read(now.latest, words)) continue;
        if (faults) fill(now.first_fault, kPending);
        seen.replays += replays, seen.faults += faults;
        news.push_back({watch, replays, faults, seen.summary.counts(words)});
    }
    return news;
}

void GraphCensuses::put(Job* jobs, size_t count, void* stream, Memory memory) {
    const Target target{memory.slots, memory.results, Watch::none, nullptr, true};
    for (size_t i = 0; i < count; ++i) {
        if (!jobs[i].tiles) throw std::invalid_argument("an empty tensor needs no census");
        jobs[i].slot = u16(i);
    }
    gpu_.prepare(jobs, count, target);
    gpu_.launch(jobs, count, stream, target);
    for (size_t i = 0; i < count; ++i) summaries_.push_back(jobs[i].summary);
}

Counts GraphCensuses::counts(const char* results, size_t number) const {
    const Summary& summary = summaries_.at(number);
    u64 words[kFields];
    std::memcpy(words, results + number * sizeof words, sizeof words);
    return summary.counts(words);
}

std::string GraphCensuses::signs(const char* results, double limit) const {
    std::string signs(size(), 0);
    for (size_t i = 0; i < size(); ++i) {
        const Counts c = counts(results, i);
        const i64 values = i64(summaries_[i].size * summaries_[i].repeat);
        signs[i] = char((c.nan ? nan : 0) | (c.posinf ? posinf : 0) | (c.neginf ? neginf : 0) |
                        (c.nan + c.posinf + c.neginf == values ? all_bad : 0) | (c.at_max ? at_max : 0) |
                        (c.max_abs * double(values) > limit ? huge : 0));
    }
    return signs;
}

}  // namespace tensorsan
