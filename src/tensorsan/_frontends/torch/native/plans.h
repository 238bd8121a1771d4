// What Python has worked out about an op, once, in the form that the hook needs. `hook_plans.py` describes the fields.
#pragma once

#include <ATen/core/function_schema.h>

#include <atomic>
#include <optional>
#include <vector>

#include "python.h"

namespace tensorsan {

enum class Way { pass, unfold, record, foreach, python };
enum class Role { compute, copy, allocate, test, choose, read };
enum Interest { kLoneNumber = 1, kNarrowResult = 2, kHugeOperand = 4, kScaledNumber = 8 };

// It outlives the GIL, so it owns no Python object.
struct OpPlan {
    struct Operand {
        int position;
        double omitted;  // a default, which does not count as a scalar operand
    };

    OpPlan(const c10::FunctionSchema& schema, const Object& plan)
        : custom_schema(schema.name().rfind("aten::", 0) ? std::optional(schema) : std::nullopt),
          object(plan.ATTRIBUTE(plan).get()),
          name(plan.ATTRIBUTE(plan).ATTRIBUTE(name).get()),
          way(Way(plan.ATTRIBUTE(way).integer())),
          role(Role(plan.ATTRIBUTE(role).integer())),
          arguments(plan.ATTRIBUTE(arguments).integer()),
          returns(plan.ATTRIBUTE(returns).integer()),
          writes(integers(plan.ATTRIBUTE(writes))),
          results(integers(plan.ATTRIBUTE(results))),
          scratch(integers(plan.ATTRIBUTE(scratch))),
          basis(plan.ATTRIBUTE(basis).integer()),
          interests(plan.ATTRIBUTE(interests).integer()),
          beta(plan.ATTRIBUTE(beta).integer()),
          grads(plan.ATTRIBUTE(grads).integer()),
          grad_scale(plan.ATTRIBUTE(grad_scale).integer()),
          most_written(plan.ATTRIBUTE(most_written).integer()),
          autocasts_on_cpu(plan.ATTRIBUTE(autocasts_on_cpu).is_true()),
          autocasts_on_gpu(plan.ATTRIBUTE(autocasts_on_gpu).is_true()),
          picks(plan.ATTRIBUTE(picks).is_true()),
          bounded(plan.ATTRIBUTE(bounded).is_true()),
          validates(plan.ATTRIBUTE(validates).is_true()) {
        const Object listed = plan.ATTRIBUTE(operands);
        for (Py_ssize_t i = 0; i < listed.size(); ++i)
            operands.push_back({int(listed[i][0].integer()), listed[i][1].real()});
    }

    // Whether its operands must be looked at before it runs.
    bool is_early() const { return !writes.empty() || validates || way == Way::python; }

    mutable std::atomic<bool> has_inner_ops{false};
    std::optional<c10::FunctionSchema> custom_schema;
    PyObject *object, *name;  // Python keeps its plans for good
    Way way;
    Role role;
    size_t arguments, returns;
    std::vector<Operand> operands;
    std::vector<int> writes, results, scratch;
    int basis, interests, beta, grads, grad_scale;
    int64_t most_written;
    bool autocasts_on_cpu, autocasts_on_gpu, picks, bounded, validates;

  private:
    static std::vector<int> integers(const Object& items) {
        std::vector<int> found;
        for (Py_ssize_t i = 0; i < items.size(); ++i) found.push_back(int(items[i].integer()));
        return found;
    }
};

}  // namespace tensorsan
