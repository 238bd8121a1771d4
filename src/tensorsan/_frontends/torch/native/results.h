// Sketches the results of plain ops for `compare`, as `results/ops.py` would. It leaves any other op to that.
#pragma once

#include "recorder.h"

namespace tensorsan {

class ResultRecorder final : public Listener {
  public:
    explicit ResultRecorder(const Object& host)
        : Listener(host),
          op_context_(host.ATTRIBUTE(recorder).ATTRIBUTE(op_context)),
          memories_(host.ATTRIBUTE(memories)),
          kinds_(host.ATTRIBUTE(kinds)),
          formats_(host.ATTRIBUTE(formats)),
          results_(host.ATTRIBUTE(results)),
          sketch_(host.ATTRIBUTE(sketch)),
          raw_stream_(host.ATTRIBUTE(raw_stream)),
          new_result_(host.ATTRIBUTE(new_result)),
          made_(host.ATTRIBUTE(made)) {}

    bool begin(Call& call) override {
        const OpPlan& plan = *call.plan;
        if (!PyDict_GetItem(kinds_.get(), plan.name) || plan.way != Way::record || !plan.writes.empty()) return false;
        c10::SmallVector<Object, 4> parents;
        bool are_known = true;
        for (const OpPlan::Operand& operand : plan.operands)
            for_each_tensor(call.arguments[operand.position], [&](const at::Tensor& tensor) {
                if (is_number(tensor)) return;
                if (const Object result = result_in(tensor)) parents.push_back(result);
                else are_known = false;
            });
        if (are_known) call.parents = tuple_from(parents);
        return are_known;
    }

    bool finish(Call& call, c10::ArrayRef<c10::IValue> returned) override {
        const OpPlan& plan = *call.plan;
        c10::SmallVector<const at::Tensor*, 3> made;
        bool are_plain = true;
        for (const int position : plan.results)
            for_each_tensor(returned[position], [&](const at::Tensor& tensor) {
                are_plain &= is_dense(tensor.key_set()) && format_of(tensor);
                if (tensor.numel()) made.push_back(&tensor);
            });
        if (!are_plain) return false;
        Place& place = *call.place;
        if (const Object step = op_context_.ATTRIBUTE(step); place.when[1].integer() != step.integer())
            place.when = host.ATTRIBUTE(at_step)(place.when, step);
        const Object row = Object::borrow(PyDict_GetItem(kinds_.get(), plan.name)), arguments = plain_arguments(call);
        for (const at::Tensor* tensor : made) {
            const Object format = format_of(*tensor), shape = tuple_from(tensor->sizes());
            const int device = tensor->is_cpu() ? -1 : tensor->device().index();
            const Object slot =
                sketch_(reinterpret_cast<uintptr_t>(tensor->const_data_ptr()), format[0], shape,
                        tuple_from(tensor->strides()), device, device < 0 ? to_python(0) : raw_stream_(device));
            const Object epsilon = device >= 0 && tensor->scalar_type() == at::kFloat ? row[1] : format[1];
            const Object result = new_result_(tuple_of(plan.name, row[0], place.site, place.when, call.parents, shape,
                                                       format[0], arguments, epsilon, slot, slot));
            const Py_ssize_t id = results_.size();
            if (PyList_Append(results_.get(), result.get())) throw PythonError();
            made_(torch::jit::toPyObject(tensor->storage()), id);
        }
        return true;
    }

    bool knows(const at::Tensor& tensor) override { return memory_of(tensor); }

  private:
    static bool is_number(const at::Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

    PyObject* memory_of(const at::Tensor& tensor) const {
        return PyDict_GetItem(memories_.get(), to_python(reinterpret_cast<uintptr_t>(storage_of(tensor))).get());
    }

    // Null if Python must put it on the tape first.
    Object result_in(const at::Tensor& tensor) const {
        PyObject* memory = is_dense(tensor.key_set()) && tensor.has_storage() ? memory_of(tensor) : nullptr;
        const Object result = memory ? Object::borrow(memory).ATTRIBUTE(result) : Object();
        return result && result.integer() >= 0 ? result : Object();
    }

    // Its name and epsilon.
    Object format_of(const at::Tensor& tensor) const {
        return Object::borrow(PyDict_GetItem(formats_.get(), to_python(int(tensor.scalar_type())).get()));
    }

    static Object plain_arguments(const Call& call) {
        c10::SmallVector<Object, 6> found;
        for (const c10::IValue& value : call.arguments) {
            if (value.isIntList()) found.push_back(tuple_from(value.toDimVector()));
            else if (value.isInt() || value.isDouble() || value.isBool() || value.isString() ||
                     (value.isTensor() && value.toTensor().defined() && is_number(value.toTensor()) &&
                      !value.toTensor()._is_zerotensor()))
                found.push_back(torch::jit::toPyObject(value));
        }
        return tuple_from(found);
    }

    const Object op_context_, memories_, kinds_, formats_, results_, sketch_, raw_stream_, new_result_, made_;
};

}  // namespace tensorsan
