// Observes each PyTorch op through `at::RecordFunction`, and enters Python only for those that `recorder.h` leaves.
#pragma once

#include <ATen/SavedTensorHooks.h>

#include <atomic>
#include <list>

#include "recorder.h"

namespace tensorsan {
namespace {

using Key = c10::DispatchKey;

// Threads keep this without the GIL, so all that belongs to Python is in the recorder.
struct Trace {
    std::atomic<bool> open{true};
    std::list<OpPlan> plans;
    std::shared_ptr<Listener> recorder;
};

// By the handle of their callbacks, which PyTorch carries into the autograd engine's threads. The GIL is the lock.
std::map<at::CallbackHandle, std::shared_ptr<Trace>>& traces =
    *new std::map<at::CallbackHandle, std::shared_ptr<Trace>>;

// An op that has begun and not ended. The ops inside its kernel are not looked at.
struct Running {
    const at::RecordFunction* function = nullptr;
    const OpPlan* plan = nullptr;
    int exceptions = 0;  // that were on their way when it began
    bool has_inner_ops = false, switched_off = false;
    Call call;
};

struct Thread {
    at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
    std::shared_ptr<Trace> trace;
    ska::flat_hash_map<const char*, const OpPlan*> plans;
    Running op;
    std::vector<Running> outer_ops;  // those for which autograd runs `op`
    bool in_python = false;
    u64 reported = 0;  // the last `listeners_added` for which this thread was announced
};
thread_local Thread thread;

bool is_finalizing() {
#if PY_VERSION_HEX >= 0x030D0000
    return Py_IsFinalizing();
#else
    return _Py_IsFinalizing();
#endif
}

// Holds the GIL, and gives Python the state that a dispatch mode would have.
class InPython {
  public:
    InPython() : gil_(PyGILState_Ensure()), below_(kAbovePython) {
        thread.in_python = true;
        PyErr_Fetch(&type_, &value_, &traceback_);
    }
    ~InPython() {
        PyErr_Restore(type_, value_, traceback_);
        thread.in_python = false;
        PyGILState_Release(gil_);
    }

    // A fault of the tracer's own goes into the report.
    template <class Work>
    void run(const Object& host, PyObject* op, Work work) {
        try {
            return work();
        } catch (const PythonError&) {
        } catch (const std::exception& failure) {
            PyErr_SetString(PyExc_RuntimeError, failure.what());
        }
        pass_error(host, "failed", op);
    }

    static void pass_error(const Object& host, const char* method, PyObject* op) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyErr_NormalizeException(&type, &value, &traceback);
        if (traceback) PyException_SetTraceback(value, traceback);
        Py_XDECREF(PyObject_CallMethod(host.get(), method, "ON", op ? op : Py_None, value));
        Py_XDECREF(type), Py_XDECREF(traceback);
        PyErr_Clear();
    }

  private:
    static constexpr c10::DispatchKeySet kAbovePython =
        c10::DispatchKeySet(c10::DispatchKeySet::FULL) ^
        (c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, Key::Python) | c10::DispatchKeySet(Key::Python));

    PyGILState_STATE gil_;
    c10::impl::ExcludeDispatchKeyGuard below_;
    PyObject *type_, *value_, *traceback_;
};

// Gives the work this thread's recorder, under the GIL. Does nothing once the trace is closed.
template <class Work>
void with_recorder(PyObject* op, Work work) {
    InPython python;
    if (const auto recorder = thread.trace->recorder) python.run(recorder->host, op, [&] { work(*recorder); });
}

std::unique_ptr<at::ObserverContext> op_begins(const at::RecordFunction& function);
void op_ends(const at::RecordFunction& function, at::ObserverContext*);

at::RecordFunctionCallback observer() {
    return at::RecordFunctionCallback(op_begins, op_ends)
        .needsInputs(true)
        .needsOutputs(true)
        .scopes({at::RecordScope::FUNCTION});
}

// The innermost trace's. There are several only if one was opened inside an op.
at::CallbackHandle entered_handle() {
    at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
    for (const auto& entry : at::get_record_function_tls_().sorted_tls_callbacks_)
        if (entry.callback_.start() == op_begins) handle = entry.handle_;
    return handle;
}

// Null for what is no op, such as the autograd engine's own records.
const OpPlan* plan_of(const at::RecordFunction& function) {
    // This points into the op's schema. That of a custom op may be freed, and its memory used for another.
    const char* key = function.overload_name();
    if (const auto found = thread.plans.find(key); found != thread.plans.end())
        if (!found->second || !found->second->custom_schema ||
            found->second->custom_schema == function.operator_schema())
            return found->second;
    const OpPlan* plan = nullptr;
    if (function.operator_name()) {
        with_recorder(nullptr, [&](Listener& recorder) {
            const Object found = recorder.host.ATTRIBUTE(plan_of)(function.name(), key);
            plan = &thread.trace->plans.emplace_back(*function.operator_schema(), found);
        });
        if (!plan) return nullptr;
    }
    return thread.plans[key] = plan;
}

// Whether the dispatcher will hand the op to something that runs other ops, which are then observed instead.
bool is_redirected(const OpPlan& plan, c10::ArrayRef<c10::IValue> arguments, c10::impl::LocalDispatchKeySet local) {
    c10::DispatchKeySet keys;
    for_each_tensor(arguments, [&](const at::Tensor& tensor) { keys = keys | tensor.key_set(); });
    // A transform excludes its keys while its wrappers are still on their way to it.
    constexpr c10::DispatchKeySet kWrappers{Key::Python, Key::Functionalize, Key::Batched, Key::FuncTorchBatched,
                                            Key::FuncTorchGradWrapper};
    constexpr c10::DispatchKeySet kModes{Key::Python, Key::Functionalize, Key::FuncTorchDynamicLayerFrontMode,
                                         Key::FuncTorchDynamicLayerBackMode};
    const c10::DispatchKeySet active = (keys | local.included_) - local.excluded_;
    return keys.has_any(kWrappers) || active.has_any(kModes) ||
           (plan.autocasts_on_cpu && active.has(Key::AutocastCPU)) ||
           (plan.autocasts_on_gpu && active.has(Key::AutocastCUDA));
}

// A wrapper, such as DTensor, has no data of its own.
bool has_subclass_with_data(c10::ArrayRef<c10::IValue> arguments) {
    bool found = false;
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
        if (tensor.key_set().has(Key::Python) && tensor.has_storage())
            found |= storage_of(tensor)->_mutable_data_ptr_no_checks().get() != nullptr;
    });
    return found;
}

bool has_saved_tensor_hooks() { return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty(); }

// An observer is called above autograd, which may run ops of its own before and after the kernel: a tangent's formula,
// a hook that packs saved tensors, a custom op's `setup_context`, or a copy of what an op overwrites.
bool autograd_may_run_ops(const OpPlan& plan, c10::ArrayRef<c10::IValue> arguments) {
    bool requires_grad = false, has_tangent = false;
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
        if (!tensor.unsafeGetTensorImpl()->autograd_meta()) return;
        requires_grad |= tensor.requires_grad(), has_tangent |= tensor._fw_grad(0).defined();
    });
    if (has_tangent || !requires_grad || !c10::GradMode::is_enabled()) return has_tangent;
    return !plan.writes.empty() || plan.custom_schema || has_saved_tensor_hooks();
}

Object to_objects(c10::ArrayRef<c10::IValue> values) {
    return tuple_from(values, [](const c10::IValue& value) {
        // The tangent of a Python number has no data, which PyTorch would read.
        const bool is_zero = value.isTensor() && value.toTensor()._is_zerotensor() &&
                             value.toTensor().unsafeGetTensorImpl()->is_wrapped_number();
        return is_zero ? to_python(0) : torch::jit::toPyObject(value);
    });
}

void begin_in_python(Listener& recorder, Call& call) {
    call.steps = recorder.host.ATTRIBUTE(before)(call.plan->object, to_objects(call.arguments), call.frame);
}

void record(Listener& recorder, Call& call, c10::ArrayRef<c10::IValue> returned) {
    const OpPlan& plan = *call.plan;
    if (!call.is_early) {
        call.place = recorder.places.find(recorder.host, plan.name);
        if (!recorder.begin(call)) begin_in_python(recorder, call);
    } else if (!std::exchange(call.has_begun, false)) return;
    else if (c10::GradMode::is_enabled()) recorder.places.claim(call.place);
    if (!call.steps && recorder.finish(call, returned)) return;
    if (!call.steps) begin_in_python(recorder, call);
    recorder.host.ATTRIBUTE(after)(plan.object, call.steps, to_objects(returned));
}

// Records an op whose kernel has run, with the results that autograd has shown. The op itself may never return them.
void record_shown(Listener& recorder, Call& call) {
    const OpPlan& plan = *call.plan;
    const std::vector<c10::IValue> shown = std::exchange(call.shown, {});
    if (!plan.writes.empty()) {
        const c10::IValue& written = call.arguments[plan.writes[0]];
        if (plan.results.empty() && written.isTensor() && written.toTensor()._version() != call.version)
            record(recorder, call, std::vector(plan.returns, written));
    } else if (plan.returns == 1 && plan.way == Way::record && shown.size() == 1) record(recorder, call, shown);
    else if (!shown.empty())
        recorder.host.ATTRIBUTE(shown)(plan.object, to_objects(call.arguments), call.frame, to_objects(shown));
}

// Called when autograd runs an op inside `outer`. An operand that has no record, and that `outer` was not given, must
// be one of `outer`'s results.
void before_autograds_op(Listener& recorder, Call& outer, const OpPlan& plan, c10::ArrayRef<c10::IValue> arguments) {
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
        if (!is_dense(tensor.key_set()) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
        bool known = recorder.knows(tensor);
        auto compare = [&](const at::Tensor& other) {
            known |= other.has_storage() && storage_of(other) == storage_of(tensor);
        };
        for_each_tensor(outer.arguments, compare), for_each_tensor(outer.shown, compare);
        if (!known && outer.plan->writes.empty() && !tensor.is_view()) outer.shown.emplace_back(tensor);
    });
    if (plan.way != Way::pass) record_shown(recorder, outer);
}

std::unique_ptr<at::ObserverContext> op_begins(const at::RecordFunction& function) {
    Thread& own = thread;
    if (own.in_python) return nullptr;
    const auto local = c10::impl::tls_local_dispatch_key_set();
    const bool is_autograds = own.op.call.is_open && !local.excluded_.has(Key::AutogradCPU);
    if (own.op.function && !is_autograds) return own.op.has_inner_ops = true, nullptr;
    // What PyTorch hides from dispatch modes is none of the program's work.
    if (local.excluded_.has(Key::Python) || is_finalizing()) return nullptr;
    if (const at::CallbackHandle handle = entered_handle(); handle != own.handle) {
        if (own.op.function) return nullptr;
        InPython python;
        const auto found = traces.find(own.handle = handle);
        own.trace = found == traces.end() ? nullptr : found->second;
        own.plans.clear();
    }
    const OpPlan* plan = own.trace && own.trace->open ? plan_of(function) : nullptr;
    if (!plan || plan->way == Way::unfold || function.inputs().size() < plan->arguments) return nullptr;
    // TorchScript passes its whole stack.
    const auto arguments = function.inputs().slice(function.inputs().size() - plan->arguments);
    if (is_redirected(*plan, arguments, local)) {
        if (plan->way != Way::pass && has_subclass_with_data(arguments))
            with_recorder(plan->name, [&](Listener& recorder) {
                recorder.host.ATTRIBUTE(subclass_runs_op)(to_objects(arguments));
            });
        return nullptr;
    }
    if (is_autograds) {
        InPython python;
        if (const auto recorder = own.trace->recorder)
            python.run(recorder->host, plan->name,
                       [&] { before_autograds_op(*recorder, own.op.call, *plan, arguments); });
        own.outer_ops.push_back(std::exchange(own.op, {}));
    }

    Running& op = own.op;
    Call& call = op.call;
    op.function = &function, op.plan = plan, op.has_inner_ops = false;
    call.is_open =
        plan->way != Way::pass && !local.excluded_.has(Key::AutogradCPU) && autograd_may_run_ops(*plan, arguments);
    // PyTorch would box the arguments and results of each op inside, which takes longer than switching off and on.
    // A collective would also carry the hook into its library's threads.
    op.switched_off =
        plan->way == Way::python || (plan->has_inner_ops.load(std::memory_order_relaxed) && !call.is_open);
    if (op.switched_off) at::disableCallback(own.handle);
    if (plan->way == Way::pass) return nullptr;

    call.plan = plan, op.exceptions = std::uncaught_exceptions();
    call.arguments.assign(arguments.begin(), arguments.end());
    if (!(call.is_early = call.is_open || plan->is_early())) return nullptr;
    with_recorder(plan->name, [&](Listener& recorder) {
        if (call.is_open) {
            call.frame = Object::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
            if (!plan->writes.empty() && arguments[plan->writes[0]].isTensor()) {
                const at::Tensor& written = arguments[plan->writes[0]].toTensor();
                call.version = written.defined() && !written.is_inference() ? written._version() : 0;
            }
        }
        call.place = recorder.places.find(recorder.host, plan->name);
        if (!recorder.begin(call)) begin_in_python(recorder, call);
        call.has_begun = true;
    });
    return nullptr;
}

void conclude(const Thread& own, Running& op, c10::ArrayRef<c10::IValue> outputs) {
    InPython python;
    Call& call = op.call;
    if (const auto recorder = own.trace->recorder) {
        const OpPlan& plan = *call.plan;
        const Object& host = recorder->host;
        // A debugger's prompt runs inside a trace function, where no other one would be called.
        const bool can_raise = !PyThreadState_Get()->tracing;
        // A signal that came during the op would be handled in the tracer's code, and its error pass for a fault.
        if (can_raise && PyErr_CheckSignals()) python.pass_error(host, "interrupted", nullptr);
        python.run(host, plan.name, [&] {
            if (std::uncaught_exceptions() == op.exceptions && outputs.size() >= plan.returns) {
                record(*recorder, call, outputs.slice(outputs.size() - plan.returns));
                if (can_raise && recorder->has_news()) host.ATTRIBUTE(deliver)();
                return;
            }
            // A checkpoint ends its recomputation with an error from its hook.
            if (call.is_open) record_shown(*recorder, call);
            if (can_raise) host.ATTRIBUTE(raised)(plan.object, to_objects(call.arguments), has_saved_tensor_hooks());
        });
    }
    call.clear();
}

void op_ends(const at::RecordFunction& function, at::ObserverContext*) {
    Thread& own = thread;
    Running& op = own.op;
    if (op.function != &function) return;
    op.function = nullptr;
    if (op.switched_off) at::reenableCallback(own.handle);
    else if (op.has_inner_ops) op.plan->has_inner_ops.store(true, std::memory_order_relaxed);
    if (op.call.plan && !is_finalizing()) conclude(own, op, function.outputs());
    if (!own.outer_ops.empty()) op = std::move(own.outer_ops.back()), own.outer_ops.pop_back();
}

// Python is told, once for each listener that is added, of each thread that runs an op outside every hook.
PyObject* on_other_thread = nullptr;
std::atomic<u64> listeners_added{0};

std::unique_ptr<at::ObserverContext> any_op_begins(const at::RecordFunction&) {
    Thread& own = thread;
    if (own.reported == listeners_added || own.in_python || entered_handle()) return nullptr;
    if (is_finalizing() || !PyGILState_GetThisThreadState()) return nullptr;
    InPython python;
    own.reported = listeners_added;
    Py_XDECREF(PyObject_CallNoArgs(on_other_thread)), PyErr_Clear();
    return nullptr;
}

}  // namespace
}  // namespace tensorsan
