// Observes each PyTorch op through `at::RecordFunction`, and enters Python only for those that `recorder.h` leaves.
// `hook_build.py` compiles this against the user's own PyTorch, and `hook.py` is the host that it calls.
#include <ATen/SavedTensorHooks.h>

#include <atomic>
#include <list>

#include "recorder.h"

// Its header takes longer to compile than all the rest. The result is a `pybind11::object`, which is laid out as this.
namespace torch::jit {
__attribute__((visibility("default"))) tensorsan::Object toPyObject(c10::IValue value);
}

namespace tensorsan {
namespace {

using Key = c10::DispatchKey;

// Threads keep this without the GIL, so all that belongs to Python is in the recorder.
struct Trace {
    std::atomic<bool> open{true};
    std::list<OpPlan> plans;
    std::shared_ptr<Recorder> recorder;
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
        InPython python;
        const auto recorder = thread.trace->recorder;
        if (!recorder) return nullptr;
        python.run(recorder->host, nullptr, [&] {
            const Object found = recorder->host.ATTRIBUTE(plan_of)(function.name(), key);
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

void begin_in_python(Recorder& recorder, Call& call) {
    call.steps = recorder.host.ATTRIBUTE(before)(call.plan->object, to_objects(call.arguments), call.frame);
}

void record(Recorder& recorder, Call& call, c10::ArrayRef<c10::IValue> returned) {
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
void record_shown(Recorder& recorder, Call& call) {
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

// Autograd runs an op for another. An operand with no record, and none of the other's, is a result of that.
void before_autograds_op(Recorder& recorder, Call& outer, const OpPlan& plan, c10::ArrayRef<c10::IValue> arguments) {
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
        if (!is_dense(tensor.key_set()) || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return;
        bool known = recorder.values.find(storage_of(tensor)).known || !recorder.values.format_of(tensor);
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
        if (plan->way == Way::pass || !has_subclass_with_data(arguments)) return nullptr;
        InPython python;
        if (const auto recorder = own.trace->recorder)
            python.run(recorder->host, plan->name,
                       [&] { recorder->host.ATTRIBUTE(subclass_runs_op)(to_objects(arguments)); });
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
    InPython python;
    if (const auto recorder = own.trace->recorder)
        python.run(recorder->host, plan->name, [&] {
            if (call.is_open) {
                call.frame = Object::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
                if (!plan->writes.empty() && arguments[plan->writes[0]].isTensor()) {
                    const at::Tensor& written = arguments[plan->writes[0]].toTensor();
                    call.version = written.defined() && !written.is_inference() ? written._version() : 0;
                }
            }
            call.place = recorder->places.find(recorder->host, plan->name);
            if (!recorder->begin(call)) begin_in_python(*recorder, call);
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
                if (can_raise && recorder->sessions_state.HAS(has_news)) host.ATTRIBUTE(deliver)();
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

// The functions of the module.

template <class Pointer>
Pointer* pointer_in(const Object& address) {
    return reinterpret_cast<Pointer*>(address.integer());
}

Object open(const Object& args) {
    const at::CallbackHandle handle = at::addThreadLocalCallback(observer());
    at::removeCallback(handle);
    const auto trace = std::make_shared<Trace>();
    trace->recorder = std::make_shared<Recorder>(args[0]);
    traces[handle] = trace;
    return to_python(handle);
}

Object close(const Object& args) {
    if (const auto entry = traces.extract(args[0].integer()))
        entry.mapped()->open = false, entry.mapped()->recorder.reset();
    return {};
}

Object leave(const Object& args) {
    if (entered_handle() == at::CallbackHandle(args[0].integer())) at::removeCallback(entered_handle());
    return {};
}

Object enter(const Object& args) {
    if (entered_handle() == at::CallbackHandle(args[0].integer())) return {};
    at::RecordFunctionTLS state = at::get_record_function_tls_();
    state.sorted_tls_callbacks_.emplace_back(observer(), args[0].integer());
    at::set_record_function_tls_(state);
    return {};
}

Object is_active(const Object& args) {
    const bool hidden = thread.op.function || thread.in_python;
    return to_python(!hidden && entered_handle() == at::CallbackHandle(args[0].integer()));
}

Object has_entered(const Object& args) { return to_python(entered_handle() == at::CallbackHandle(args[0].integer())); }

Object watch_other_threads(const Object& args) {
    Py_XSETREF(on_other_thread, args[0].release());
    ++listeners_added;
    return to_python(
        at::addGlobalCallback(at::RecordFunctionCallback(any_op_begins).scopes({at::RecordScope::FUNCTION})));
}

Object stop_watching(const Object& args) { return at::removeCallback(args[0].integer()), Object(); }

Object scalar_type(const Object& args) { return to_python(Values::scalar_type_of(args[0])); }

// These take a trace's handle first, and do nothing once that is closed.

Object get(Recorder& recorder, const Object& args) {
    const auto value = Ref<Value>::reclaim_copy(recorder.values.own(pointer_in<c10::StorageImpl>(args[1])));
    if (!value) return {};
    if (!value->allocation) return recorder.values.object_of(*value);
    return tuple_of(value->allocation, value->place->site, value->place->when, value->step);
}

Object set(Recorder& recorder, const Object& args) {
    return recorder.values.set(pointer_in<c10::StorageImpl>(args[1]), {}, args[2]), Object();
}

// For each tensor: the hook's own value, if one describes it whole.
std::vector<Ref<Value>> values_of(const Recorder& recorder, const Object& tensors) {
    std::vector<Ref<Value>> found(tensors.size());
    for (size_t i = 0; i < found.size(); ++i) {
        const Object object = tensors[i];
        const auto* tensor = object ? pointer_in<c10::TensorImpl>(object.ATTRIBUTE(_cdata)) : nullptr;
        if (!tensor || !is_dense(tensor->key_set()) || !tensor->has_storage()) continue;
        Value* value = recorder.values.own(tensor->storage().unsafeGetStorageImpl());
        if (value && value->serial && value->format && !value->allocation && value->size == tensor->numel())
            found[i] = Ref<Value>::reclaim_copy(value);
    }
    return found;
}

Object serials(Recorder& recorder, const Object& args) {
    return tuple_from(values_of(recorder, args[1]),
                      [](const Ref<Value>& value) { return value ? to_python(value->serial) : Object(); });
}

using Snapshot = std::vector<Ref<Value>>;

Object snapshot(Recorder& recorder, const Object& args) {
    auto free = [](PyObject* capsule) { delete static_cast<Snapshot*>(PyCapsule_GetPointer(capsule, nullptr)); };
    return Object::steal(PyCapsule_New(new Snapshot(values_of(recorder, args[1])), nullptr, free));
}

Object peaks(Recorder& recorder, const Object& args) {
    return tuple_from(*static_cast<Snapshot*>(PyCapsule_GetPointer(args[1].get(), nullptr)),
                      [&](const Ref<Value>& value) {
                          if (value && value->finite() && value->counts.at_max != kUnknown)
                              return to_python(value->counts.max_abs);
                          return value ? recorder.values.object_of(*value) : Object();
                      });
}

Object flush(Recorder& recorder, const Object&) { return recorder.censuses.flush(), Object(); }
Object collect(Recorder& recorder, const Object& args) {
    return recorder.censuses.collect(args[1].is_true()), Object();
}
Object length(Recorder& recorder, const Object&) { return to_python(recorder.tape.length()); }
Object end(Recorder& recorder, const Object&) { return to_python(recorder.tape.end()); }
Object emit_before(Recorder& recorder, const Object& args) {
    return to_python(recorder.tape.emit_before(args[1].integer()));
}
Object sweep(Recorder& recorder, const Object&) { return recorder.values.sweep(), Object(); }
Object forked(Recorder& recorder, const Object&) { return recorder.censuses.forked(), recorder.tape.clear(), Object(); }
Object enter_thread(Recorder& recorder, const Object&) { return recorder.places.enter_thread(), Object(); }
Object module_freed(Recorder& recorder, const Object& args) {
    return recorder.places.module_freed(pointer_in<void>(args[1])), Object();
}

Object claim(Recorder& recorder, const Object& args) {
    const auto place = c10::make_intrusive<Place>();
    place->site = args[1], place->op = args[2];
    return recorder.places.claim(place), Object();
}

Object maker_of_running_node(Recorder& recorder, const Object&) {
    const auto node = torch::autograd::get_current_node();
    const Ref<Place> place = node ? recorder.places.maker_of(*node) : Ref<Place>();
    return place ? tuple_of(place->site, place->op) : Object();
}

template <auto function>
PyObject* exported(PyObject*, PyObject* tuple) {
    try {
        const Object args = Object::borrow(tuple);
        if constexpr (std::is_invocable_v<decltype(function), Object>) return to_python(function(args)).release();
        else {
            const auto found = traces.find(args[0].integer());
            if (found == traces.end()) Py_RETURN_NONE;
            const auto recorder = found->second->recorder;
            return to_python(function(*recorder, args)).release();
        }
    } catch (const PythonError&) {
    } catch (const std::exception& failure) {
        PyErr_SetString(PyExc_RuntimeError, failure.what());
    }
    return nullptr;
}

#define EXPORT(name) {#name, exported<name>, METH_VARARGS, nullptr}
PyMethodDef functions[] = {
    EXPORT(open),
    EXPORT(close),
    EXPORT(enter),
    EXPORT(leave),
    EXPORT(is_active),
    EXPORT(has_entered),
    EXPORT(get),
    EXPORT(set),
    EXPORT(flush),
    EXPORT(collect),
    EXPORT(length),
    EXPORT(end),
    EXPORT(sweep),
    EXPORT(emit_before),
    EXPORT(enter_thread),
    EXPORT(forked),
    EXPORT(claim),
    EXPORT(module_freed),
    EXPORT(scalar_type),
    EXPORT(serials),
    EXPORT(peaks),
    EXPORT(snapshot),
    EXPORT(maker_of_running_node),
    EXPORT(watch_other_threads),
    EXPORT(stop_watching),
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tensorsan_hook", nullptr, -1, functions};

}  // namespace
}  // namespace tensorsan

PyMODINIT_FUNC PyInit_tensorsan_hook() { return PyModule_Create(&tensorsan::definition); }
