// The Python face of the sketch kernels. `_native.pyi` describes it.
#include <chrono>
#include <cmath>
#include <thread>

#include "arguments.h"
#include "sketch_cpu.h"
#include "sketch_ring.h"

using namespace nanobind::literals;

namespace tensorsan {
namespace {

using namespace std::chrono;

constexpr auto kBetweenSignsOfLife = 50ms;

struct BoundRing : SketchRing {
    BoundRing(Gpu& gpu, u64 slots, u64 results, u32 capacity, nb::callable ensure_alive)
        : SketchRing(gpu, pointer<SketchSlot*>(slots), pointer<SketchResult*>(results), capacity),
          ensure_alive(std::move(ensure_alive)) {}

    nb::callable ensure_alive;
};

nb::tuple as_tuple(nb::handle sequence) {
    return PyTuple_Check(sequence.ptr()) ? nb::borrow<nb::tuple>(sequence) : nb::tuple(sequence);
}

class Sketches {
  public:
    Sketches(nb::object codes, nb::callable ring_of, nb::object capturing_error)
        : codes_(std::move(codes)), ring_of_(std::move(ring_of)), capturing_error_(std::move(capturing_error)) {}

    u64 add_strided(u64 address, nb::handle dtype, nb::handle shape, nb::handle strides, int device, u64 stream,
                    double floor) {
        return add_coded(address, nb::cast<u64>(codes_[dtype]), shape, strides, 0, device, stream, floor);
    }

    u64 add_coded(u64 address, u64 code, nb::handle shape, nb::handle strides, i64 offset, int device, u64 stream,
                  double floor) {
        if (std::isnan(floor)) throw std::invalid_argument("the floor is NaN; pass -inf for none");
        if (device < -1) throw std::invalid_argument("the device must be a GPU's number, or -1 for the CPU");
        Request request = read_request(address, code, as_tuple(shape), as_tuple(strides));
        request.offset = offset;
        const OrderedPlan plan(request);
        if (device == -1 || !plan.size) add_on_cpu(plan, floor);
        else add_on_gpu(plan, floor, ring(device), pointer<void*>(stream));
        return all_->size() - 1;
    }

    u64 slots() const { return all_->size(); }

    void read(u64 first, u64 count, u64 address) {
        if (first > slots() || count > slots() - first) throw std::out_of_range("there is no such slot");
        for (u64 i = 0; i < count; ++i) {
            const Sketch& sketch = (*all_)[first + i];
            wait_until([&] { return sketch.skipped != kNotArrived; });
            pointer<Sketch*>(address)[i] = sketch;
        }
    }

  private:
    // Other threads may run in both of these, so each takes its slot last.
    void add_on_cpu(const OrderedPlan& plan, double floor) {
        std::optional<nb::gil_scoped_release> unlocked;
        if (plan.size >= kValuesWorthUnlocking) unlocked.emplace();
        const Sketch sketch = sketch_on_cpu(plan, floor);
        unlocked.reset();
        all_->push_back(sketch);
    }

    void add_on_gpu(const OrderedPlan& plan, double floor, SketchRing& ring, void* stream) {
        if (ring.gpu().is_capturing(stream)) {
            PyErr_SetString(capturing_error_.ptr(), "a tensor cannot be sketched while a CUDA graph is being captured");
            throw nb::python_error();
        }
        SketchJob job(plan, floor);
        wait_until([&] { return ring.make_room(); });
        const u32 place = ring.launch(job, stream);
        // A launch may outlive this object, so it shares the slots.
        ring.deliver(place, plan.size, {all_, &all_->emplace_back()});
    }

    BoundRing& ring(int device) {
        for (const Lane& lane : lanes_)
            if (lane.device == device) return *lane.ring;
        nb::object owner = ring_of_(device);
        return *lanes_.emplace_back(Lane{device, nb::cast<BoundRing*>(owner), owner}).ring;
    }

    // Other threads run meanwhile, and may add lanes.
    template <class Done>
    void wait_until(Done done) {
        if (done()) return;
        const auto began = steady_clock::now();
        for (auto next_sign = began + kBetweenSignsOfLife;;) {
            for (const Lane& lane : lanes_) lane.ring->sweep();
            if (done()) return;
            const auto now = steady_clock::now();
            if (now > next_sign) {
                if (PyErr_CheckSignals()) throw nb::python_error();
                for (size_t i = 0; i < lanes_.size(); ++i) lanes_[i].ring->ensure_alive();
                next_sign = now + kBetweenSignsOfLife;
            } else if (now - began > 20us) {
                const nb::gil_scoped_release unlocked;
                std::this_thread::yield();
            }
        }
    }

    struct Lane {
        int device;
        BoundRing* ring;
        nb::object owner;
    };

    nb::object codes_;
    nb::callable ring_of_;
    nb::object capturing_error_;
    std::vector<Lane> lanes_;
    // A deque never moves its items.
    std::shared_ptr<std::deque<Sketch>> all_ = std::make_shared<std::deque<Sketch>>();
};

}  // namespace

void bind_sketches(nb::module_& module) {
    nb::class_<BoundRing> ring(module, "SketchRing");
    ring.attr("CAPACITY") = SketchRing::kCapacity;
    ring.attr("SLOT_BYTES") = sizeof(SketchSlot);
    ring.attr("RESULT_BYTES") = sizeof(SketchResult);
    ring.def(nb::init<Gpu&, u64, u64, u32, nb::callable>(), nb::keep_alive<1, 2>());

    nb::class_<Sketches>(module, "Sketches")
        .def(nb::init<nb::object, nb::callable, nb::object>())
        .def("add_strided", &Sketches::add_strided, "address"_a, "dtype"_a, "shape"_a, "strides"_a, "device"_a,
             "stream"_a, "floor"_a = -HUGE_VAL)
        .def("_add_coded", &Sketches::add_coded)
        .def("_slots", &Sketches::slots)
        .def("_read", &Sketches::read);
}

}  // namespace tensorsan
