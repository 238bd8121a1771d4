// Takes the census of tensors: at once on the CPU, and on a GPU without waiting, the small ones many to a launch.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "../../../_census/native/cpu.h"
#include "values.h"

namespace tensorsan {

// |result| <= constant + first * A + second * B + product * A * B, for operands no larger than A and B.
struct Bound {
    double constant, first, second, product;
    Value *a, *b;  // b is null for one operand
};

class Censuses {
  public:
    struct Put {
        Ref<Value> value;
        c10::Storage storage;
        const void* start;  // of the storage's data, which the program may yet free
        Object request;
    };

    struct Device {
        int index;
        Object queue, put, put_many;
        size_t room;
        std::deque<Ref<Value>> waiting;
        std::vector<Put> batch;
        Object stream;  // of the latest census
        i64 held_bytes = 0;
    };

    Censuses(const Object& host, Values& values)
        : values_(values),
          queue_of_(host.ATTRIBUTE(queue_of)),
          raw_stream_(host.ATTRIBUTE(raw_stream)),
          count_(reinterpret_cast<CountOnCpu>(host.ATTRIBUTE(count_on_cpu).integer())),
          worth_a_launch_(host.ATTRIBUTE(worth_a_launch).integer()),
          far_below_the_limit_(host.ATTRIBUTE(far_below_the_limit).real()),
          rounding_(host.ATTRIBUTE(rounding).real()) {}

    // Null for the CPU, and for a GPU that the kernel cannot run on.
    Device* device_of(const at::TensorBase& tensor) {
        const int index = tensor.is_cpu() ? -1 : tensor.get_device();
        auto found = devices_.find(index);
        if (found == devices_.end()) {
            std::optional<Device> device;
            if (const Object queue = queue_of_(index))
                device = Device{index, queue, queue.ATTRIBUTE(put), queue.ATTRIBUTE(put_many),
                                size_t(queue.ATTRIBUTE(capacity).integer()) / 2};
            found = devices_.emplace(index, std::move(device)).first;
        }
        return found->second ? &*found->second : nullptr;
    }

    // The value's shape may leave out the repeats of an expanded tensor. On a device the session's lock must be held.
    // With `together`, more are about to follow, and even a large one waits for `flush`.
    void count(const Ref<Value>& value, const at::TensorBase& tensor, const Bound* bound, bool together) {
        const auto address = reinterpret_cast<u64>(tensor.const_data_ptr());
        Device* device = device_of(tensor);
        if (!device) return count_at_once(*value, address, tensor.strides());
        // A lone number is read as quickly, and may be a loss or its scale, whose exact size matters.
        if (!value->format->is_provable || value->size == 1) bound = nullptr;
        if (bound && prove(*value, *bound)) return;
        if (device->waiting.size() + device->batch.size() >= device->room) collect(true);
        use_current_stream(*device);
        const bool flat = tensor.is_contiguous();
        const Object shape = flat ? tuple_of(value->size) : tuple_from(value->shape);
        const Object strides = flat ? tuple_of(1) : tuple_from(tensor.strides());
        if (together || value->size < worth_a_launch_) {
            const c10::Storage& storage = tensor.storage();
            device->batch.push_back(
                {value, storage, storage.data(), tuple_of(address, value->format->code, shape, strides)});
            value->waiting = true, value->device = device->index;
            device->held_bytes += storage.nbytes();
            if (!together && (device->batch.size() >= kMostInABatch || device->held_bytes > kMostHeldBytes))
                flush(*device);
            return;
        }
        const Object claim = bound ? claim_for(*bound, *device) : Object();
        value->ticket = device->put(address, value->format->code, shape, strides, device->stream, claim).integer();
        value->waiting = true, value->device = device->index;
        device->waiting.push_back(value);
    }

    bool holds_any() const {
        return std::any_of(devices_.begin(), devices_.end(),
                           [](auto& each) { return each.second && !each.second->batch.empty(); });
    }

    bool holds(const c10::StorageImpl* storage) const {
        for (const auto& [index, device] : devices_)
            for (size_t i = 0; device && i < device->batch.size(); ++i)
                if (device->batch[i].storage.unsafeGetStorageImpl() == storage) return true;
        return false;
    }

    void flush() {
        for (auto& [index, device] : devices_)
            if (device) flush(*device);
    }

    void collect(bool wait) {
        flush();
        for (auto& [index, device] : devices_) {
            if (!device || device->waiting.empty()) continue;
            const Object results = device->queue.ATTRIBUTE(take)(wait);
            for (Py_ssize_t i = 0, size = results.size(); i < size; ++i) {
                const Ref<Value> value = std::move(device->waiting.front());
                device->waiting.pop_front();
                values_.settle(*value, counts_from(results[i]));
            }
        }
    }

    // The parent's GPU is out of a child's reach, and so is its memory.
    void forked() { new auto(std::exchange(devices_, {})); }

  private:
    static constexpr size_t kMostInABatch = 64;
    static constexpr i64 kMostHeldBytes = 16 << 20, kValuesWorthUnlocking = 1 << 16;

    void count_at_once(Value& value, u64 address, c10::IntArrayRef strides) const {
        const u64 code = value.format->code.integer();
        PyThreadState* unlocked = value.size >= kValuesWorthUnlocking ? PyEval_SaveThread() : nullptr;
        Counts counts;
        const bool counted = count_(address, code, int(strides.size()), value.shape.data(),
                                    reinterpret_cast<const i64*>(strides.data()), &counts);
        if (unlocked) PyEval_RestoreThread(unlocked);
        if (!counted) throw std::invalid_argument("the shape of a tensor cannot be counted");
        value.settle(counts);
    }

    void use_current_stream(Device& device) {
        const Object stream = raw_stream_(device.index);
        if (device.stream && stream.integer() == device.stream.integer()) return;
        flush(device);
        device.stream = stream;
    }

    void flush(Device& device) {
        if (device.batch.empty()) return;
        const std::vector<Put> batch = std::exchange(device.batch, {});
        device.held_bytes = 0;
        const Object requests = Object::steal(PyList_New(0));
        std::vector<Ref<Value>> launched;
        for (const Put& put : batch) {
            // If the launch fails, nothing must wait for it.
            put.value->waiting = false;
            // Sharding frees a storage's data. What was computed from it is still counted.
            if (put.storage.data() != put.start) values_.settle(*put.value, finite_up_to(0));
            else if (PyList_Append(requests.get(), put.request.get())) throw PythonError();
            else launched.push_back(put.value);
        }
        if (launched.empty()) return;
        i64 ticket = device.put_many(requests, device.stream).integer();
        for (const Ref<Value>& value : launched) {
            value->waiting = true, value->ticket = ticket++;
            device.waiting.push_back(value);
        }
    }

    // A kernel's scratch is taken as finite without a census, and so has no known size.
    static bool has_a_size(const Value& value) { return value.counts.at_max != kUnknown || value.counts.max_abs > 0; }

    bool prove(Value& value, const Bound& bound) const {
        for (const Value* operand : {bound.a, bound.b})
            if (operand && !(operand->finite() && has_a_size(*operand))) return false;
        const double a = bound.a->counts.max_abs, b = bound.b ? bound.b->counts.max_abs : 0;
        const double most = bound.constant + bound.first * a + bound.second * b + bound.product * a * b;
        if (most < far_below_the_limit_) value.settle(finite_up_to(most * rounding_));
        return value.counted;
    }

    // What the GPU needs in order to skip the read, once it has counted the operands.
    Object claim_for(Bound bound, Device& device) {
        i64 tickets[] = {-1, -1};
        for (int i = 0; i < (bound.b ? 2 : 1); ++i) {
            const Value& operand = i ? *bound.b : *bound.a;
            double &own = i ? bound.second : bound.first, &other = i ? bound.first : bound.second;
            if (operand.finite() && has_a_size(operand)) {
                bound.constant += own * operand.counts.max_abs, other += bound.product * operand.counts.max_abs;
                own = bound.product = 0;
                continue;
            }
            if (!operand.waiting || operand.device != device.index) return {};
            if (operand.ticket < 0) flush(device);
            if ((tickets[i] = operand.ticket) < 0) return {};
        }
        return tuple_of(tickets[0], tickets[1], bound.constant * rounding_, bound.first * rounding_,
                        bound.second * rounding_, bound.product * rounding_);
    }

    Values& values_;
    Object queue_of_, raw_stream_;
    CountOnCpu count_;
    i64 worth_a_launch_;
    double far_below_the_limit_, rounding_;
    std::map<int, std::optional<Device>> devices_;
};

}  // namespace tensorsan
