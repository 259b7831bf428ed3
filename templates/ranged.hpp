
/* Shared by the C++ headers of all models with ranges. Model may be from an older release's. */
#ifndef PACKAGER_CXX_RANGES_1
#define PACKAGER_CXX_RANGES_1

namespace packager {

template <class Api, class Inputs, class Outputs> class RangedModel;

/* As Model, but each input whose shape varies must come with its shape. */
template <class Api, class... In, class... Out>
class RangedModel<Api, std::tuple<In...>, std::tuple<Out...>>
    : public Model<Api, std::tuple<In...>, std::tuple<Out...>> {
    using Base = Model<Api, std::tuple<In...>, std::tuple<Out...>>;
    static constexpr std::size_t n_inputs = sizeof...(In), n_outputs = sizeof...(Out);

public:
    using Base::Base;

    std::tuple<Tensor<Out>...> run(const Span<const In> &...inputs) const {
        auto allocate = [](auto &&...shapes) {
            return std::tuple<Tensor<Out>...>(Tensor<Out>(std::move(shapes))...);
        };
        std::tuple<Tensor<Out>...> outputs = std::apply(allocate, output_shapes(inputs...));
        std::apply([&](auto &...each) { run_into(inputs..., each...); }, outputs);
        return outputs;
    }

    void run_into(const Span<const In> &...inputs, const Span<Out> &...outputs) const {
        const Inputs bound = bind({inputs...});
        const std::array<detail::Argument, n_outputs> given{outputs...};
        std::array<Extents, n_outputs> shapes;
        std::array<packager_tensor, n_outputs> tensors;
        for (std::size_t i = 0; i != n_outputs; i++) {
            const packager_tensor_info info = output_at(bound, i, shapes[i]);
            if (!given[i].fits(info))
                throw Error("output " + given[i].text(info) + ", expected " +
                            detail::text_of(detail::shape_of(info)) +
                            "\n  size it by output_shapes");
            tensors[i] = given[i].as(info);
        }
        check(Api::run(this->handle(), bound.data(), n_inputs, tensors.data(), n_outputs));
    }

    static std::array<Shape, n_outputs> output_shapes(const Span<const In> &...inputs) {
        const Inputs bound = bind({inputs...});
        std::array<Shape, n_outputs> shapes;
        Extents extents;
        for (std::size_t i = 0; i != n_outputs; i++)
            shapes[i] = detail::shape_of(output_at(bound, i, extents));
        return shapes;
    }

private:
    using Inputs = std::array<packager_tensor, n_inputs>;
    using Extents = std::array<std::int64_t, Api::most_axes>;

    static void check(int status) {
        if (status != 0) throw Error(Api::last_error());
    }

    /* The library judges the shapes. Only a span knows whether it holds that many elements. */
    static Inputs bind(const std::array<detail::Argument, n_inputs> &inputs) {
        Inputs bound;
        for (std::size_t i = 0; i != n_inputs; i++) {
            const detail::Argument &input = inputs[i];
            packager_tensor_info info = Api::inputs_at(0)[i];
            if (!input.shape.empty()) {
                info.ndim = static_cast<std::int32_t>(input.shape.size());
                info.shape = input.shape.data();
            } else if (Api::varies[i]) {
                throw Error("input " + detail::quoted(info) + " varies in size, and has no shape\n"
                            "  give it its shape, as in model.run({ids, {1, 128}})");
            }
            if (!input.fits(info))
                throw Error("input " + input.text(info) + "\n  pass the elements of " +
                            detail::text_of(detail::shape_of(info)) + ", and no more");
            bound[i] = input.as(info);
        }
        return bound;
    }

    static packager_tensor_info output_at(const Inputs &inputs, std::size_t i, Extents &shape) {
        packager_tensor_info info = Api::outputs(nullptr)[i];
        if (static_cast<std::size_t>(info.ndim) > shape.size())
            throw Error("output " + detail::quoted(info) + " has more axes than in the header\n"
                        "  compile with the library's own header");
        check(Api::output_shape(inputs.data(), n_inputs, i, shape.data()));
        info.shape = shape.data();
        return info;
    }
};

} // namespace packager

#endif
