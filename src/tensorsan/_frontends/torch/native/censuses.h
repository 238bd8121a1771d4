// Takes the census of tensors: at once on the CPU, and on a GPU without waiting, the small ones many to a launch.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <deque>
#include <map>
#include <optional>

#include "values.h"

namespace tensorsan {

// |result| <= constant + first * A + second * B + product * A * B, for operands no larger than A and B.
struct Bound {
    double constant, first, second, product;
    Ref<Value> a, b;  // the same, if there is one operand
};

class Censuses {
  public:
    // A census that is put off. Its storage is held, so that the memory is not used again meanwhile.
    struct Held {
        Ref<Value> value;
        c10::Storage storage;
        const void *start, *address;       // of the storage's data, which the program may yet free, and of the tensor's
        c10::SmallVector<i64, 5> strides;  // none if it is contiguous
    };

    struct Device {
        int index;
        Object queue;
        void* native;
        PutInQueue put;
        TakeFromQueue take;
        size_t room;
        std::deque<Ref<Value>> waiting;
        std::vector<Held> batch;
        i64 held_bytes = 0;
        std::optional<c10::StreamId> stream;  // of the latest census
        u64 raw_stream = 0;
    };

    Censuses(const Object& host, Values& values)
        : values_(values),
          recorder_(host.ATTRIBUTE(recorder)),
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
            if (const Object queue = queue_of_(index)) {
                const Object addresses = queue.ATTRIBUTE(addresses)();
                device = Device{index,
                                queue,
                                reinterpret_cast<void*>(addresses[0].integer()),
                                reinterpret_cast<PutInQueue>(addresses[1].integer()),
                                reinterpret_cast<TakeFromQueue>(addresses[2].integer()),
                                size_t(queue.ATTRIBUTE(capacity).integer()) / 2};
            }
            found = devices_.emplace(index, std::move(device)).first;
        }
        return found->second ? &*found->second : nullptr;
    }

    // The value's shape may leave out the repeats of an expanded tensor. With `together`, more are about to follow, and
    // even a large one waits for `flush`.
    void count(const Ref<Value>& value, const at::TensorBase& tensor, const Bound* bound, bool together) {
        const auto* strides = tensor.is_contiguous() ? nullptr : reinterpret_cast<const i64*>(tensor.strides().data());
        Device* device = device_of(tensor);
        if (!device) return count_at_once(*value, view_of(*value, tensor.const_data_ptr(), strides));
        // A lone number is read as quickly, and may be a loss or its scale, whose exact size matters.
        if (!value->format->is_provable || value->size == 1) bound = nullptr;
        if (bound && prove(*value, *bound)) return;
        if (device->waiting.size() + device->batch.size() >= device->room) collect(true);
        use_current_stream(*device, tensor.device());
        value->device = device->index;
        if (together || value->size < worth_a_launch_) {
            const c10::Storage& storage = tensor.storage();
            Held& held = device->batch.emplace_back(Held{value, storage, storage.data(), tensor.const_data_ptr(), {}});
            if (strides) held.strides.assign(strides, strides + tensor.dim());
            value->waiting = true, device->held_bytes += storage.nbytes();
            if (!together && (device->batch.size() >= kMostInABatch || device->held_bytes > kMostHeldBytes))
                flush(*device);
            return;
        }
        const std::optional<Claim> claim = bound ? claim_for(*bound, *device) : std::nullopt;
        const View view = view_of(*value, tensor.const_data_ptr(), strides);
        value->ticket = device->put(device->native, &view, 1, device->raw_stream, claim ? &*claim : nullptr);
        if (value->ticket < 0) throw PythonError();
        value->waiting = true;
        device->waiting.push_back(value);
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
            if (wait) device->queue.ATTRIBUTE(wait)();
            for (Counts counts; device->take(device->native, &counts);) {
                const Ref<Value> value = std::move(device->waiting.front());
                device->waiting.pop_front();
                values_.settle(*value, counts);
            }
        }
    }

    // The parent's GPU is out of a child's reach, and so is its memory.
    void forked() { new auto(std::exchange(devices_, {})); }

  private:
    static constexpr size_t kMostInABatch = 64;
    static constexpr i64 kMostHeldBytes = 16 << 20, kValuesWorthUnlocking = 1 << 16, kOne = 1;

    static View view_of(const Value& value, const void* address, const i64* strides) {
        if (!strides) return {reinterpret_cast<u64>(address), value.format->code, 1, &value.size, &kOne};
        return {reinterpret_cast<u64>(address), value.format->code, i64(value.shape.size()), value.shape.data(),
                strides};
    }

    void count_at_once(Value& value, const View& view) const {
        PyThreadState* unlocked = value.size >= kValuesWorthUnlocking ? PyEval_SaveThread() : nullptr;
        Counts counts;
        const bool counted = count_(&view, &counts);
        if (unlocked) PyEval_RestoreThread(unlocked);
        if (!counted) throw std::invalid_argument("the shape of a tensor cannot be counted");
        value.settle(counts);
    }

    void use_current_stream(Device& device, c10::Device where) {
        const c10::StreamId stream = c10::impl::getDeviceGuardImpl(where.type())->getStream(where).id();
        if (device.stream == stream) return;
        const u64 raw = raw_stream_(device.index).integer();
        while (!device.batch.empty()) flush(device);
        device.stream = stream, device.raw_stream = raw;
    }

    void flush(Device& device) {
        if (device.batch.empty()) return;
        // Loading a kernel lets other threads run, and one that waits for all censuses must not miss these.
        const Locked locked(recorder_.ATTRIBUTE(lock));
        std::vector<Held> batch = std::exchange(device.batch, {});
        device.batch.reserve(kMostInABatch), device.held_bytes = 0;
        const u64 stream = device.raw_stream;
        c10::SmallVector<View, kMostInABatch> views;
        std::vector<Ref<Value>> launched;
        for (const Held& held : batch) {
            if (held.storage.data() != held.start) continue;
            views.push_back(view_of(*held.value, held.address, held.strides.empty() ? nullptr : held.strides.data()));
            launched.push_back(held.value);
        }
        i64 ticket = views.empty() ? 0 : device.put(device.native, views.data(), views.size(), stream, nullptr);
        for (const Held& held : batch) held.value->waiting = false;
        if (ticket < 0) throw PythonError();
        for (Ref<Value>& value : launched) {
            value->waiting = true, value->ticket = ticket++;
            device.waiting.push_back(std::move(value));
        }
        if (views.size() < batch.size()) throw std::runtime_error("an extension freed a result before it was counted");
    }

    // A kernel's scratch is taken as finite without a census, and so has no known size.
    static bool is_known(const Value& value) {
        return value.finite() && (value.counts.at_max != kUnknown || value.counts.max_abs > 0);
    }

    bool prove(Value& value, const Bound& bound) const {
        if (!is_known(*bound.a) || !is_known(*bound.b)) return false;
        const double a = bound.a->counts.max_abs, b = bound.b->counts.max_abs;
        const double most = bound.constant + bound.first * a + bound.second * b + bound.product * a * b;
        if (most < far_below_the_limit_) value.settle(finite_up_to(most * rounding_));
        return value.counted;
    }

    // What the GPU needs in order to skip the read, once it has counted the operands.
    std::optional<Claim> claim_for(Bound bound, Device& device) {
        i64 tickets[] = {-1, -1};
        for (const int i : {0, 1}) {
            const Value& operand = i ? *bound.b : *bound.a;
            double &own = i ? bound.second : bound.first, &other = i ? bound.first : bound.second;
            if (is_known(operand)) {
                bound.constant += own * operand.counts.max_abs, other += bound.product * operand.counts.max_abs;
                own = bound.product = 0;
                continue;
            }
            if (!operand.waiting || operand.device != device.index) return std::nullopt;
            if (operand.ticket < 0) flush(device);
            if ((tickets[i] = operand.ticket) < 0) return std::nullopt;
        }
        return Claim{tickets[0],
                     tickets[1],
                     bound.constant * rounding_,
                     bound.first * rounding_,
                     bound.second * rounding_,
                     bound.product * rounding_};
    }

    Values& values_;
    Object recorder_, queue_of_, raw_stream_;
    CountOnCpu count_;
    i64 worth_a_launch_;
    double far_below_the_limit_, rounding_;
    std::map<int, std::optional<Device>> devices_;
};

}  // namespace tensorsan
