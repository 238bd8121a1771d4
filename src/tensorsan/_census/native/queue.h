// Launches censuses on a GPU and hands back their results. The GIL is the lock for all of it.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "api.h"
#include "launch.h"
#include "plan.h"

namespace tensorsan {

// The CUDA driver is reached through pointers, so building needs no toolkit and loading no driver.
struct Driver {
    int (*launch)(const void* config, void* function, void** arguments, void** extra);
    int (*get_context)(void** context);
    int (*push_context)(void* context);
    int (*pop_context)(void** context);
    int (*is_capturing)(void* stream, int* status);
    std::function<void*(u64 code, Variant variant)> load_kernel;
    std::function<void(const char* what, int status)> fail;  // throws
};

// Where the blocks of a launch meet and publish, as the device addresses it.
struct Target {
    Slot* slots;
    void* results;
    Watch watch;
    Alarm alarm{};
    bool in_graph = false;
};

// A plan as the kernel takes it.
struct Job {
    explicit Job(const Plan& plan);

    const u8* address;
    u64 length, tiles;
    Summary summary;
    std::vector<u64> layout;  // empty for values side by side in row-major order
    u16 slot = 0;
};

class Gpu {
  public:
    Gpu(Driver driver, void* context, u32 multiprocessors, bool overlaps_launches);

    bool is_capturing(void* stream);
    // May compile, and let other threads run meanwhile: call it before tickets are given out.
    void prepare(const Job* jobs, size_t count, const Target& target);
    void launch(const Job* jobs, size_t count, void* stream, const Target& target, const Proof& proof = {});
    // For a kernel that lays out its own argument. It too may compile.
    void launch_alone(u64 code, Variant variant, u64 blocks, void* stream, void* argument);
    u32 resident_blocks() const { return resident_blocks_; }

  private:
    class CurrentContext;

    void* kernel(u64 code, Variant variant);
    void start(u64 code, Variant variant, u64 blocks, void* stream, void* argument);
    void launch_table(const Job* const* jobs, size_t count, Variant variant, void* stream, const Target&, const Proof&);
    u64 tiles_per_block(u64 tiles, bool one_tensor, const Proof& proof) const;

    Driver driver_;
    void* context_;
    u32 resident_blocks_;
    bool overlaps_launches_;
    std::unordered_map<u64, void*> kernels_;
};

struct Memory {
    Slot* slots;    // on the device, zeroed
    void* results;  // pinned host memory, which the device reaches at the same address
};

class Queue {
  public:
    // Twice the capacity, so that a proof's source outlives every ticket that can name it.
    static constexpr u64 kCapacity = 8192, kSlots = 2 * kCapacity;

    Queue(Gpu& gpu, Memory memory);

    // Returns the first ticket. A claim is for a single job.
    u64 put(Job* jobs, size_t count, void* stream, const Claim* claim = nullptr, Alarm alarm = {});
    std::optional<Counts> take_one();
    u64 outstanding() const { return next_ - taken_; }
    // Numbers tickets from zero again. Nothing may be outstanding.
    void restart() { taken_ = next_ = 0; }
    // Polls until all that is outstanding has finished, or the time is up. `unlock` runs before any long wait.
    bool wait(double seconds, const std::function<void()>& unlock) const;

  private:
    struct Ticket {
        Summary summary;
        void* stream;
        double bound;  // once taken
    };

    Result& result(u64 ticket) const { return static_cast<Result*>(memory_.results)[ticket % kSlots]; }
    std::optional<Counts> peek(u64 ticket) const;
    bool resolve(i64 ticket, void* stream, const double*& on_device, double& known) const;
    Proof make_proof(const Claim& claim, u64 code, void* stream) const;

    Gpu& gpu_;
    Memory memory_;
    std::vector<Ticket> tickets_;
    u64 taken_ = 0, next_ = 0;
    bool broken_ = false;
};

// Censuses captured in CUDA graphs. Nothing says when a graph dies, so each keeps its slot for good.
class Watches {
  public:
    static constexpr u64 kCapacity = 8192;

    struct News {
        u64 watch;
        u32 replays, faults;  // since the last call
        Counts counts;        // of the first fault among them, else of the latest replay
    };

    Watches(Gpu& gpu, Memory memory) : gpu_(gpu), memory_(memory) {}

    // Returns the first watch's number, or nothing if there is no room for all.
    std::optional<u64> put(Job* jobs, size_t count, void* stream, Watch watch);
    // The device must be idle.
    std::vector<News> news();

  private:
    struct Seen {
        Summary summary;
        u32 replays, faults;
    };

    Gpu& gpu_;
    Memory memory_;
    std::vector<Seen> seen_;
};

// The censuses in one CUDA graph, numbered from zero. They publish to device memory, of which the host reads copies.
class GraphCensuses {
  public:
    enum Sign : u8 { nan = 1, posinf = 2, neginf = 4, all_bad = 8, at_max = 16, huge = 32 };

    explicit GraphCensuses(Gpu& gpu) : gpu_(gpu) {}

    // The memory has a slot and a result for each job. No job may be empty.
    void put(Job* jobs, size_t count, void* stream, Memory memory);
    size_t size() const { return summaries_.size(); }
    Counts counts(const char* results, size_t number) const;
    // The signs of each census. It is huge if its largest magnitude times its size is above the limit.
    std::string signs(const char* results, double limit) const;

  private:
    Gpu& gpu_;
    std::vector<Summary> summaries_;
};

}  // namespace tensorsan
