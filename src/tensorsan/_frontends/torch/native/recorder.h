// Records the ops on plain, finite tensors, as `recorder.py` would. Each function answers false to leave an op to that.
#pragma once

#include <ATen/core/ivalue.h>

#include <cmath>

#include "tape.h"

// Its header takes longer to compile than all the rest. The result is a `pybind11::object`, which is laid out as this.
namespace torch::jit {
__attribute__((visibility("default"))) tensorsan::Object toPyObject(c10::IValue value);
}

namespace tensorsan {

inline c10::StorageImpl* storage_of(const at::TensorBase& tensor) { return tensor.storage().unsafeGetStorageImpl(); }

// On the CPU or a CUDA device, and neither sparse, nested, lazily negated nor wrapped.
inline bool is_dense(c10::DispatchKeySet keys) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet kDense{Key::CPU,          Key::CUDA,        Key::ADInplaceOrView, Key::AutogradCPU,
                                         Key::AutogradCUDA, Key::AutocastCPU, Key::AutocastCUDA};
    return kDense.isSupersetOf(keys);
}

template <class Take>
void for_each_tensor(c10::ArrayRef<c10::IValue> items, Take&& take) {
    for (const c10::IValue& item : items) {
        if (item.isList()) for_each_tensor(item.toListRef(), take);
        else if (item.isTensor() && item.toTensor().defined()) take(item.toTensor());
    }
}

// One run of an op. An op on lists makes one record for each position.
struct Call {
    const OpPlan* plan = nullptr;
    std::vector<c10::IValue> arguments;
    c10::SmallVector<Op, 1> ops;
    Ref<Place> place;
    Object steps;                              // Python's, if it records the op
    Object parents;                            // for `compare`: the results that its operands hold
    bool is_early = false, has_begun = false;  // whether its operands are read before it runs, and have been
    bool on_device = false;                    // whether any of its tensors is, so that its censuses come late

    // If autograd may run ops for it: its caller, the version of what it writes, and the results that those ops took.
    bool is_open = false;
    Object frame;
    int64_t version = 0;
    std::vector<c10::IValue> shown;

    void clear() {
        plan = nullptr, has_begun = on_device = is_open = false;
        arguments.clear(), ops.clear(), shown.clear(), place = {}, steps = {}, parents = {}, frame = {};
    }
};

// Takes the ops that `observer.h` sees. It answers false to leave one to its host in Python.
class Listener {
  public:
    explicit Listener(const Object& host) : host(host), places(host) {}
    virtual ~Listener() = default;
    virtual bool begin(Call& call) = 0;
    virtual bool finish(Call& call, c10::ArrayRef<c10::IValue> returned) = 0;
    // Whether it has seen what the tensor holds.
    virtual bool knows(const at::Tensor& tensor) = 0;
    // Whether the program should be stopped.
    virtual bool has_news() const { return false; }

    const Object host;
    Places places;
};

class Recorder final : public Listener {
  public:
    explicit Recorder(const Object& host)
        : Listener(host),
          recorder(host.ATTRIBUTE(recorder)),
          recorders_state(recorder.ATTRIBUTE(__dict__)),
          sessions_state(recorder.ATTRIBUTE(session).ATTRIBUTE(__dict__)),
          values(host),
          censuses(host, values),
          tape(host, values),
          op_context_(recorder.ATTRIBUTE(op_context)) {}

    // Reads the operands' values.
    bool begin(Call& call) override {
        const OpPlan& plan = *call.plan;
        if (plan.way == Way::python || recorders_state.HAS(capture) || recorders_state.HAS(setting)) return false;
        if (plan.role == Role::read && sessions_state.HAS(wants_reads)) return false;
        Visit visit(*this, call);
        call.ops.resize(visit.lanes);
        for (size_t lane = 0; lane < visit.lanes; ++lane)
            if (!visit.read_operands(call.ops[lane], lane) || !visit.may_write(lane)) return false;
        if (visit.must_flush) censuses.flush();
        return true;
    }

    // Counts the results.
    bool finish(Call& call, c10::ArrayRef<c10::IValue> returned) override {
        const OpPlan& plan = *call.plan;
        if (plan.role == Role::read) return !returned[0].isDouble() || std::isfinite(returned[0].toDouble());
        Visit visit(*this, call);
        for (size_t lane = 0; lane < visit.lanes; ++lane)
            if (!visit.count_results(call.ops[lane], lane, returned)) return false;
        if (visit.lanes > 1 && visit.on_device) censuses.flush();
        for (Op& op : call.ops) {
            if (op.outputs.empty() || plan.role == Role::allocate) continue;
            if (!visit.on_device) {
                // The operands are still alive, so Python can look at them.
                if (!tape.is_healthy(op)) return false;
            } else if (op.any_value([](const Value& value) { return !value.counted; }) || !tape.is_healthy(op))
                visit.append(std::move(op));
        }
        for (auto& [storage, value] : visit.written) value ? values.set(storage, value) : values.forget(storage);
        if (visit.on_device && tape.end() >= poll_at_) poll_at_ = tape.end() + kPollEvery, host.ATTRIBUTE(poll)();
        return true;
    }

    bool knows(const at::Tensor& tensor) override {
        return values.find(storage_of(tensor)).known || !values.format_of(tensor);
    }
    bool has_news() const override { return sessions_state.HAS(has_news); }

    const Object recorder, recorders_state, sessions_state;
    Values values;
    Censuses censuses;
    Tape tape;

  private:
    static constexpr u64 kPollEvery = 256;
    static constexpr size_t kMostBounds = 1024;

    // The work of one callback.
    struct Visit {
        Recorder& self;
        Call& call;
        const OpPlan& plan = *call.plan;
        size_t lanes = 1;
        bool& on_device = call.on_device;
        bool must_flush = false;
        c10::SmallVector<std::pair<c10::StorageImpl*, Ref<Value>>, 2> written;

        Visit(Recorder& self, Call& call) : self(self), call(call) {
            const auto list =
                std::find_if(call.arguments.begin(), call.arguments.end(), [](auto& each) { return each.isList(); });
            if (plan.way == Way::foreach && list != call.arguments.end()) lanes = list->toListRef().size();
        }

        void append(Op op) {
            op.place = call.place, op.step = self.op_context_.ATTRIBUTE(step).integer();
            self.tape.append(std::move(op));
        }

        // Visits an argument, or each item of a list, or for an op on lists the item of one position.
        template <class Take>
        bool each_of(const c10::IValue& argument, size_t lane, Take take) const {
            if (!argument.isList()) return take(argument);
            const auto items = argument.toListRef();
            if (plan.way == Way::foreach) return lane >= items.size() || take(items[lane]);
            return std::all_of(items.begin(), items.end(), take);
        }

        template <class Take>
        bool each_tensor_of(const c10::IValue& argument, size_t lane, Take take) const {
            return each_of(argument, lane, [&](const c10::IValue& item) {
                return !item.isTensor() || !item.toTensor().defined() || take(item.toTensor());
            });
        }

        template <class Take>
        bool each_written(size_t lane, Take take) const {
            for (const int position : plan.writes) {
                const c10::IValue& argument = call.arguments[position];
                if (plan.way == Way::foreach && !argument.isList()) continue;
                if (position == plan.grads && !is_given(call.arguments[plan.grad_scale])) continue;
                if (!each_tensor_of(argument, lane, take)) return false;
            }
            return true;
        }

        static bool is_given(const c10::IValue& argument) {
            return argument.isTensor() && argument.toTensor().defined();
        }

        bool is_plain(const at::TensorBase& tensor) {
            if (!is_dense(tensor.key_set()) || !tensor.has_storage()) return false;
            const Format* format = self.values.format_of(tensor);
            if ((format && format->is_complex) || (tensor.numel() && !has_memory(tensor))) return false;
            if (!self.censuses.device_of(tensor)) return tensor.is_cpu();
            return on_device = true;
        }

        // Sharding and offloading resize a storage, and keep its tensors.
        static bool has_memory(const at::TensorBase& tensor) {
            i64 last = tensor.storage_offset();
            for (i64 axis = 0; axis < tensor.dim(); ++axis) last += (tensor.sizes()[axis] - 1) * tensor.strides()[axis];
            return tensor.storage().data() && size_t(last + 1) * tensor.itemsize() <= tensor.storage().nbytes();
        }

        static bool is_whole(const at::TensorBase& tensor, i64 size) {
            return size * tensor.itemsize() == tensor.storage().nbytes();
        }

        Ref<Value> new_value(const at::TensorBase& tensor, int basis) const {
            const auto value = c10::make_intrusive<Value>();
            if ((value->format = self.values.format_of(tensor))) {
                value->shape.assign(tensor.sizes().begin(), tensor.sizes().end());
                value->size = tensor.numel();
            }
            value->basis = basis, value->place = call.place, value->serial = ++self.serial_;
            return value;
        }

        bool read_operands(Op& op, size_t lane) {
            op.plan = &plan, op.basis = plan.basis;
            const bool skips_first = plan.beta >= 0 && call.arguments[plan.beta].toScalar().equal(0);
            c10::SmallVector<const c10::TensorImpl*, 4> given;
            for (size_t i = skips_first; i < plan.operands.size(); ++i) {
                auto add_scalar = [&](const c10::Scalar& scalar) {
                    if (scalar.isComplex() || scalar.isSymbolic() || !std::isfinite(scalar.toDouble())) return false;
                    if (scalar.toDouble() != plan.operands[i].omitted) op.scalars.push_back(scalar.toDouble());
                    return given.push_back(nullptr), true;
                };
                auto add = [&](const c10::IValue& item) {
                    if (item.isScalar()) return add_scalar(item.toScalar());
                    if (!is_given(item)) return true;
                    const at::Tensor& tensor = item.toTensor();
                    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return add_scalar(number_in(tensor));
                    const Ref<Value> value = is_plain(tensor) ? read(tensor) : Ref<Value>();
                    if (!value || value->suspect || (!value->counted && (plan.validates || !on_device))) return false;
                    op.learned |= tensor.requires_grad();
                    op.basis = op.learned ? kData : std::min(op.basis, value->basis);
                    return op.inputs.push_back(value), given.push_back(tensor.unsafeGetTensorImpl()), true;
                };
                if (!each_of(call.arguments[plan.operands[i].position], lane, add)) return false;
            }
            op.differentiated = op.learned && c10::GradMode::is_enabled();
            if (plan.role == Role::read) return !on_device;
            // A value's trail ends in these, so Python counts their operands again.
            const bool tests_itself = plan.role == Role::test && !given.empty() && given.front() == given.back();
            if (plan.role != Role::choose && !tests_itself) return true;
            return !op.any_value([](const Value& value) { return value.format || !value.counted; });
        }

        static c10::Scalar number_in(const at::Tensor& wrapped) {
            if (wrapped._is_zerotensor()) return 0;
            if (!wrapped.is_cpu()) return NAN;
            const void* data = wrapped.const_data_ptr();
            switch (wrapped.scalar_type()) {
                case at::kDouble: return *static_cast<const double*>(data);
                case at::kLong: return *static_cast<const int64_t*>(data);
                case at::kBool: return *static_cast<const bool*>(data);
                default: return NAN;
            }
        }

        Ref<Value> empty_value(const at::TensorBase& tensor, const Ref<Place>& place) const {
            const Ref<Value> empty = new_value(tensor, kData);
            empty->place = place;
            return empty->settle({0, 0, 0, 0, 0, 0, 0, -1}), empty;
        }

        Ref<Value> read(const at::TensorBase& tensor) {
            const Format* format = self.values.format_of(tensor);
            const auto [known, value] = self.values.find(storage_of(tensor));
            if (format && !tensor.numel())
                return value && value->finite() && !value->size ? value : empty_value(tensor, {});
            if (known && !value) return {};
            if (!known || value->allocation) return format ? recount(tensor, value) : self.values.stand_in(tensor);
            if (value->format != format) return {};
            // An op that only picks values produces no non-finite one, so it may get the value of more than it reads.
            if (value->counted || !format || plan.picks) return value;
            i64 distinct = 1;
            for (i64 axis = 0; axis < tensor.dim(); ++axis)
                distinct *= tensor.strides()[axis] ? tensor.sizes()[axis] : 1;
            return distinct == value->size ? value : recount(tensor, value);
        }

        Ref<Value> recount(const at::TensorBase& tensor, const Ref<Value>& recorded) {
            Op op;
            const Ref<Value> value = op.outputs.emplace_back(new_value(tensor, recorded ? recorded->basis : kData));
            for (i64 axis = 0; axis < tensor.dim(); ++axis)
                if (!tensor.strides()[axis]) value->size /= std::exchange(value->shape[axis], 1);
            if (recorded) op.inputs.push_back(recorded);
            const Ref<Value> whole = recorded ? original(recorded) : recorded;
            const Bound part{0, 1, 0, 0, whole, whole};
            self.censuses.count(value, tensor, recorded && !recorded->allocation ? &part : nullptr, lanes > 1);
            must_flush |= lanes > 1;
            if (on_device) append(std::move(op));
            else if (op.any_value([](const Value& each) { return !each.counted; }) || !self.tape.is_healthy(op))
                return {};
            if (is_whole(tensor, value->size)) self.values.set(storage_of(tensor), value);
            return value;
        }

        static const Ref<Value>& original(const Ref<Value>& value) { return value->source ? value->source : value; }

        bool may_write(size_t lane) {
            return each_written(lane, [&](const at::Tensor& tensor) {
                if (!is_plain(tensor) || !may_replace(tensor, false) || tensor.numel() > plan.most_written)
                    return false;
                must_flush = must_flush || self.censuses.holds(storage_of(tensor));
                return true;
            });
        }

        // Python keeps the record of a storage that is written in parts.
        bool may_replace(const at::TensorBase& tensor, bool fresh) {
            const auto [known, value] = self.values.find(storage_of(tensor));
            if (known && (!value || value->suspect)) return false;
            if (!self.values.format_of(tensor)) return !known || value->allocation || !value->format;
            return (fresh && !known) || !tensor.numel() || is_whole(tensor, tensor.numel());
        }

        bool count_results(Op& op, size_t lane, c10::ArrayRef<c10::IValue> returned) {
            for (const int position : plan.results)
                if (!each_tensor_of(returned[position], lane, [&](auto& tensor) { return produce(op, tensor, true); }))
                    return false;
            for (const int position : plan.scratch)
                each_tensor_of(returned[position], lane, [&](auto& tensor) { return assume_finite(tensor), true; });
            return each_written(lane, [&](auto& tensor) { return produce(op, tensor, false); });
        }

        void assume_finite(const at::TensorBase& scratch) {
            if (!is_plain(scratch) || !self.values.format_of(scratch)) return;
            written.emplace_back(storage_of(scratch), new_value(scratch, kData)).second->settle(finite_up_to(0));
        }

        bool produce(Op& op, const at::TensorBase& tensor, bool fresh) {
            if (tensor.is_meta()) return true;
            // A written tensor was looked at before the op, but may have been resized.
            if (!is_plain(tensor) || !may_replace(tensor, fresh)) return false;
            // A copy to the host may not have landed yet.
            if (on_device && !self.censuses.device_of(tensor)) return false;
            if (!tensor.numel()) {
                // The mean of it is NaN, and the finding then shows where it was made.
                if (self.values.format_of(tensor) && is_whole(tensor, 0))
                    written.emplace_back(storage_of(tensor), empty_value(tensor, call.place));
                return true;
            }
            const Ref<Value> value = new_value(tensor, op.basis);
            if (plan.role == Role::allocate) {
                value->allocation = plan.object, value->basis = plan.basis;
                value->step = self.op_context_.ATTRIBUTE(step).integer();
            } else if (!value->format) {
                const bool is_bool = tensor.scalar_type() == at::kBool;
                if (plan.role == Role::copy && !is_bool && !op.inputs.empty() && op.inputs[0]->format) return false;
                // Integers are recorded only if they were worked out from something that may not be finite.
                if (!op.any_value([](const Value& each) { return !each.counted; }) && !is_pending(tensor)) {
                    if (!fresh) written.emplace_back(storage_of(tensor), Ref<Value>());
                    return true;
                }
                value->basis = self.values.stand_in(tensor)->basis;
            } else if (plan.role != Role::copy || !is_copy(op, *value)) {
                const std::optional<Bound> bound = on_device && plan.bounded ? self.bound_of(op) : std::nullopt;
                self.censuses.count(value, tensor, bound ? &*bound : nullptr, lanes > 1);
            }
            return op.outputs.push_back(value), written.emplace_back(storage_of(tensor), value), true;
        }

        bool is_pending(const at::TensorBase& tensor) const {
            const Ref<Value> old = self.values.find(storage_of(tensor)).value;
            return old && !old->allocation && !old->counted;
        }

        // Whether the census of a copy follows from its operands': not if it is narrower, or holds only part of them.
        static bool is_copy(Op& op, Value& output) {
            const Format& target = *output.format;
            i64 size = 0;
            bool finite = true;
            for (const Ref<Value>& input : op.inputs) {
                const Format* source = input->format;
                op.narrows |= source != &target && !(source && source->bits < target.bits && source->max <= target.max);
                size += input->size, finite &= input->finite();
            }
            if (op.narrows |= op.inputs.empty()) return false;
            if (!finite && (op.inputs.size() == 1 ? size > output.size : size != output.size)) return false;
            if (op.inputs.size() == 1) output.source = original(op.inputs[0]);
            return true;
        }
    };

    std::optional<Bound> bound_of(const Op& op) {
        const size_t operands = op.inputs.size();
        if (operands < 1 || operands > 2 || !op.inputs[0]->format || !op.inputs.back()->format) return std::nullopt;
        if (op.scalars.size() > 2) return std::nullopt;
        std::array<double, 2> scalars{};
        std::copy(op.scalars.begin(), op.scalars.end(), scalars.begin());
        const auto key = std::make_tuple(op.plan, operands, op.scalars.size(), scalars);
        auto found = bounds_.find(key);
        if (found == bounds_.end()) {
            std::optional<Bound> bound;
            if (const Object terms = host.ATTRIBUTE(bound_of)(op.plan->object, operands, tuple_from(op.scalars)))
                bound = Bound{terms[0].real(), terms[1].real(), terms[2].real(), terms[3].real(), {}, {}};
            if (bounds_.size() > kMostBounds) bounds_.clear();
            found = bounds_.emplace(key, bound).first;
        }
        std::optional<Bound> bound = found->second;
        if (bound) bound->a = Visit::original(op.inputs[0]), bound->b = Visit::original(op.inputs.back());
        return bound;
    }

    Object op_context_;
    u64 poll_at_ = kPollEvery, serial_ = 0;
    std::map<std::tuple<const OpPlan*, size_t, size_t, std::array<double, 2>>, std::optional<Bound>> bounds_;
};

}  // namespace tensorsan
