// Observes each PyTorch op through `at::RecordFunction`, and enters Python only for those that `recorder.h` leaves.
// `hook_build.py` compiles this against the user's own PyTorch, and `hook.py` is the host that it calls.
#include <c10/core/impl/TorchDispatchModeTLS.h>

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

struct Thread {
    at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
    std::shared_ptr<Trace> trace;
    ska::flat_hash_map<const char*, const OpPlan*> plans;
    const at::RecordFunction* running = nullptr;  // the ops inside it are not looked at
    const OpPlan* running_plan = nullptr;
    int inner_ops = 0;
    bool switched_off = false, in_python = false;
    int exceptions = 0;  // that were on their way when the op began
    u64 reported = 0;    // the last `listeners_added` for which this thread was announced
    Call call;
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
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyErr_NormalizeException(&type, &value, &traceback);
        Py_XDECREF(PyObject_CallMethod(host.get(), "failed", "ON", op ? op : Py_None, value));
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
        if (!found->second || found->second->is_builtin || found->second->schema_name == function.name())
            return found->second;
    const OpPlan* plan = nullptr;
    if (function.operator_name()) {
        InPython python;
        const auto recorder = thread.trace->recorder;
        if (!recorder) return nullptr;
        python.run(recorder->host, nullptr, [&] {
            const Object found = recorder->host.ATTRIBUTE(plan_of)(function.name(), key);
            plan = &thread.trace->plans.emplace_back(function.name(), found);
        });
        if (!plan) return nullptr;
    }
    return thread.plans[key] = plan;
}

// Whether the dispatcher will hand the op to something that runs other ops, which are then observed instead.
bool is_redirected(const OpPlan& plan, c10::ArrayRef<c10::IValue> arguments, c10::impl::LocalDispatchKeySet local) {
    c10::DispatchKeySet keys;
    for (const c10::IValue& argument : arguments) {
        if (argument.isTensor()) keys = keys | argument.toTensor().key_set();
        else if (argument.isList())
            for (const c10::IValue& item : argument.toListRef())
                if (item.isTensor()) keys = keys | item.toTensor().key_set();
    }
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

Object to_objects(c10::ArrayRef<c10::IValue> values) { return tuple_from(values, torch::jit::toPyObject); }

void begin_in_python(Recorder& recorder, Call& call) {
    call.steps = recorder.host.ATTRIBUTE(before)(call.plan->object, to_objects(call.arguments));
}

std::unique_ptr<at::ObserverContext> op_begins(const at::RecordFunction& function) {
    Thread& own = thread;
    if (own.in_python) return nullptr;
    if (own.running) return ++own.inner_ops, nullptr;
    const auto local = c10::impl::tls_local_dispatch_key_set();
    // What PyTorch hides from dispatch modes is none of the program's work. Nor is that of a library's own threads.
    if (local.excluded_.has(Key::Python) || is_finalizing() || !PyGILState_GetThisThreadState()) return nullptr;
    if (const at::CallbackHandle handle = entered_handle(); handle != own.handle) {
        InPython python;
        const auto found = traces.find(own.handle = handle);
        own.trace = found == traces.end() ? nullptr : found->second;
        own.plans.clear();
    }
    const OpPlan* plan = own.trace && own.trace->open ? plan_of(function) : nullptr;
    if (!plan || plan->way == Way::unfold || function.inputs().size() < plan->arguments) return nullptr;
    // TorchScript passes its whole stack.
    const auto arguments = function.inputs().slice(function.inputs().size() - plan->arguments);
    if (is_redirected(*plan, arguments, local)) return nullptr;
    own.running = &function, own.running_plan = plan, own.inner_ops = 0;
    // PyTorch would box the arguments and results of each op inside, which takes longer than switching off and on.
    if ((own.switched_off = plan->has_inner_ops.load(std::memory_order_relaxed))) at::disableCallback(own.handle);
    if (plan->way == Way::pass) return nullptr;

    Call& call = own.call;
    call.plan = plan, own.exceptions = std::uncaught_exceptions();
    call.arguments.assign(arguments.begin(), arguments.end());
    if (!plan->is_early()) return nullptr;
    InPython python;
    if (const auto recorder = own.trace->recorder)
        python.run(recorder->host, plan->name, [&] {
            call.place = recorder->places.find(recorder->host, plan->name);
            if (!recorder->begin(call)) begin_in_python(*recorder, call);
            call.has_begun = true;
        });
    return nullptr;
}

void record(Recorder& recorder, Call& call, c10::ArrayRef<c10::IValue> returned) {
    const OpPlan& plan = *call.plan;
    if (!plan.is_early()) {
        call.place = recorder.places.find(recorder.host, plan.name);
        if (!recorder.begin(call)) begin_in_python(recorder, call);
    } else if (!call.has_begun) return;
    else if (c10::GradMode::is_enabled()) recorder.places.claim(call.place);
    if (!call.steps && recorder.finish(call, returned)) return;
    if (!call.steps) begin_in_python(recorder, call);
    recorder.host.ATTRIBUTE(after)(plan.object, call.steps, to_objects(returned));
}

void op_ends(const at::RecordFunction& function, at::ObserverContext*) {
    Thread& own = thread;
    if (own.running != &function) return;
    own.running = nullptr;
    if (own.switched_off) at::reenableCallback(own.handle);
    else if (own.inner_ops) own.running_plan->has_inner_ops.store(true, std::memory_order_relaxed);
    Call& call = own.call;
    if (!call.plan || is_finalizing()) return;
    InPython python;
    if (const auto recorder = own.trace->recorder) {
        const OpPlan& plan = *call.plan;
        const c10::ArrayRef<c10::IValue> outputs = function.outputs();
        python.run(recorder->host, plan.name, [&] {
            if (std::uncaught_exceptions() > own.exceptions || outputs.size() < plan.returns)
                return void(recorder->host.ATTRIBUTE(raised)(plan.object, to_objects(call.arguments)));
            record(*recorder, call, outputs.slice(outputs.size() - plan.returns));
            if (recorder->sessions_state.HAS(has_news)) recorder->host.ATTRIBUTE(deliver)();
        });
    }
    call.plan = nullptr, call.has_begun = call.on_device = false, call.arguments.clear(), call.ops.clear(),
    call.place = {}, call.steps = {};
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
    const bool hidden = thread.running || thread.in_python;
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

// For each tensor that one of the hook's own values describes whole, what `describe` makes of that value.
template <class Describe>
Object of_each(const Recorder& recorder, const Object& tensors, Describe describe) {
    std::vector<Object> found(tensors.size());
    for (size_t i = 0; i < found.size(); ++i) {
        const Object object = tensors[i];
        const auto* tensor = object ? pointer_in<c10::TensorImpl>(object.ATTRIBUTE(_cdata)) : nullptr;
        if (!tensor || !is_dense(tensor->key_set()) || !tensor->has_storage()) continue;
        const Value* value = recorder.values.own(tensor->storage().unsafeGetStorageImpl());
        if (value && value->serial && value->format && !value->allocation && value->size == tensor->numel())
            found[i] = describe(*value);
    }
    return tuple_from(found);
}

Object serials(Recorder& recorder, const Object& args) {
    return of_each(recorder, args[1], [](const Value& value) { return to_python(value.serial); });
}

Object peaks(Recorder& recorder, const Object& args) {
    return of_each(recorder, args[1], [](const Value& value) {
        return value.finite() && value.counts.at_max != kUnknown ? to_python(value.counts.max_abs) : Object();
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
    EXPORT(maker_of_running_node),
    EXPORT(watch_other_threads),
    EXPORT(stop_watching),
    {},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tensorsan_hook", nullptr, -1, functions};

}  // namespace
}  // namespace tensorsan

PyMODINIT_FUNC PyInit_tensorsan_hook() { return PyModule_Create(&tensorsan::definition); }
