// Launches sketches on a GPU and moves their results to their owners. The GIL is the lock for all of it.
#pragma once

#include <deque>
#include <memory>

#include "queue.h"
#include "sketch_launch.h"

namespace tensorsan {

// As `skipped`: the sketch is still on its GPU.
constexpr i64 kNotArrived = -1;

// A plan as the kernel takes it. It must not be empty.
struct SketchJob {
    SketchJob(const OrderedPlan& plan, double floor);

    u64 code;
    Variant variant;
    SketchArgument<kMaxAxes> argument;
};

// One for each GPU, which all sketchers share. A place is used again as soon as its result has been moved out.
class SketchRing {
  public:
    // Several times what the driver lets the host launch ahead on one stream.
    static constexpr u32 kCapacity = 8192;

    // The slots are zeroed device memory. The results are pinned, and have the same address on the device.
    SketchRing(Gpu& gpu, SketchSlot* slots, SketchResult* results, u32 capacity);

    Gpu& gpu() const { return gpu_; }
    bool make_room();
    // Needs room. Returns the place, which must be passed to `deliver`.
    u32 launch(SketchJob& job, void* stream);
    void deliver(u32 place, u64 size, std::shared_ptr<Sketch> destination);
    // Moves out whatever has finished, in any order.
    void sweep();

  private:
    struct Delivery {
        u32 place;
        u64 size;
        std::shared_ptr<Sketch> destination;
    };

    bool finish(const Delivery& delivery);

    Gpu& gpu_;
    SketchSlot* slots_;
    SketchResult* results_;
    std::vector<u32> free_;
    std::deque<Delivery> under_way_;
};

}  // namespace tensorsan
