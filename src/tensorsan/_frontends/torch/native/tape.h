// Holds ops back until their censuses have arrived. Then it drops the healthy ones, and hands Python the rest.
#pragma once

#include "censuses.h"
#include "plans.h"

namespace tensorsan {

// The fields are those of `PendingOp`.
struct Op {
    const OpPlan* plan = nullptr;  // null for a recount
    Ref<Place> place;
    i64 step = 0;
    c10::SmallVector<Ref<Value>, 4> inputs;
    c10::SmallVector<Ref<Value>, 2> outputs;
    c10::SmallVector<double, 2> scalars;
    int basis = kData;
    bool learned = false, differentiated = false, narrows = false;

    template <class Test>
    bool any_value(Test test) const {
        auto passes = [&](const Ref<Value>& value) { return !value->allocation && test(*value); };
        return std::any_of(inputs.begin(), inputs.end(), passes) || std::any_of(outputs.begin(), outputs.end(), passes);
    }
};

class Tape {
  public:
    Tape(const Object& host, Values& values)
        : values_(values),
          emit_(host.ATTRIBUTE(emit)),
          interests_in_recounts_(int(host.ATTRIBUTE(interests_in_recounts).integer())),
          variance_overflow_(host.ATTRIBUTE(variance_overflow).real()),
          least_scale_(host.ATTRIBUTE(least_scale).real()) {}

    size_t length() const { return ops_.size(); }
    u64 end() const { return first_ + ops_.size(); }
    void append(Op op) { ops_.push_back(std::move(op)); }
    void clear() { first_ += std::exchange(ops_, {}).size(); }

    // All that it read has been counted, or stands in for a CUDA graph's result. Gives its copies and integers their
    // censuses, unless something is not finite.
    bool is_healthy(Op& op) const {
        if (op.any_value([](const Value& value) { return value.suspect || (value.is_pythons && !value.counted); }))
            return false;
        for (const Ref<Value>& output : op.outputs)
            if (!output->counted) values_.settle(*output, derived(*output, op));
        return !is_wanted(op);
    }

    bool emit_before(u64 number) {
        while (first_ < number && !ops_.empty()) {
            if (ops_.front().any_value([](const Value& value) { return value.waiting; })) return false;
            Op op = std::move(ops_.front());
            ops_.pop_front(), ++first_;
            for (const Ref<Value>& input : op.inputs) input->read_object();
            if (!is_healthy(op)) emit(op);
        }
        return true;
    }

  private:
    // A census whose launch has failed is also missing, and that has been reported.
    static Counts derived(const Value& output, const Op& op) {
        if (!output.format || !op.plan || op.plan->role != Role::copy) return finite_up_to(0);
        if (op.inputs.size() == 1 && op.inputs[0]->size == output.size) return op.inputs[0]->counts;
        Counts counts = finite_up_to(0);
        counts.zero = 0;
        for (const Ref<Value>& input : op.inputs) {
            counts.max_abs = std::max(counts.max_abs, input->counts.max_abs);
            if (input->counts.zero) counts.zero = kUnknown;
        }
        return counts;
    }

    // The conditions of `interests.py`.
    bool is_wanted(const Op& op) const {
        const int interests = op.plan ? op.plan->interests : interests_in_recounts_;
        if (!interests || op.outputs.empty()) return false;
        const Value* first = op.inputs.empty() || op.inputs[0]->allocation ? nullptr : op.inputs[0].get();
        if (interests & kHugeOperand && first && first->counts.max_abs * double(first->size) > variance_overflow_)
            return true;
        // Of an op with no scalars, on values that Python has never seen, an analysis could learn only the magnitudes.
        const bool has_a_past = !op.scalars.empty() || (first && first->object);
        if (interests & kLoneNumber && op.outputs[0]->size == 1 && has_a_past) return true;
        if (interests & kScaledNumber && first && op.outputs[0]->size == 1) {
            double largest = 0;
            for (const double scalar : op.scalars) largest = std::max(largest, scalar);
            for (const Ref<Value>& input : op.inputs)
                if (input->basis != kData && input->format) largest = std::max(largest, input->counts.max_abs);
            return largest >= least_scale_;
        }
        for (const Ref<Value>& output : op.outputs)
            if (interests & kNarrowResult && output->format && output->format->is_narrow)
                if (output->counts.at_max > 0 || (output->counts.zero && has_a_past)) return true;
        return false;
    }

    void emit(Op& op) const {
        Object allocation;
        if (!op.plan && !op.inputs.empty() && op.inputs[0]->allocation) {
            const Value& made = *op.inputs[0];
            allocation = tuple_of(made.allocation, made.place->site, made.place->when, made.step);
            op.inputs.clear();
        }
        auto object_of = [&](const Ref<Value>& value) { return values_.object_of(*value); };
        const Object inputs = tuple_from(op.inputs, object_of), outputs = tuple_from(op.outputs, object_of);
        for (const Ref<Value>& output : op.outputs) output->is_pythons = true;
        emit_(op.plan ? op.plan->object : nullptr, tuple_of(op.place->site, op.place->when, op.step), inputs, outputs,
              tuple_from(op.scalars), op.basis, op.learned, op.differentiated, op.narrows, allocation);
        for (const Ref<Value>& output : op.outputs) output->read_object();
    }

    Values& values_;
    Object emit_;
    int interests_in_recounts_;
    double variance_overflow_, least_scale_;
    std::deque<Op> ops_;
    u64 first_ = 0;
};

}  // namespace tensorsan
