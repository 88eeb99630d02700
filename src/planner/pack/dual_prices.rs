//! The dual price of each resource, from the cheapest fractional mix of nodes that covers a demand.

use super::resource_vector::{DIMENSION_COUNT, ResourceVector};

const EPSILON: f64 = 1e-9;
const MAX_PIVOTS: usize = 40;

/// A column of the linear program: one type of node.
pub struct LpColumn {
    pub cost: f64,
    pub capacity: ResourceVector,
    /// Whether it counts towards `min_nodes`.
    pub counts_toward_min_nodes: bool,
}

#[derive(Default)]
pub struct DualPrices {
    /// Dollars an hour for one unit of each dimension.
    pub per_unit: ResourceVector,
    /// The dual price of the `min_nodes` constraint, which applies where pods must run on separate nodes.
    pub per_node: f32,
    /// How many nodes of which columns the mix has.
    pub mix: Vec<(usize, f64)>,
}

impl DualPrices {
    /// Solves by the dual simplex method, which can start from zero nodes because no cost is negative.
    pub fn new(columns: &[LpColumn], demand: ResourceVector, min_nodes: u32) -> Self {
        let get_required = |dimension: usize| f64::from(demand.0.get(dimension).copied().unwrap_or(min_nodes as f32));
        let get_capacity = |column: &LpColumn, dimension: usize| {
            column.capacity.0.get(dimension).copied().unwrap_or(column.counts_toward_min_nodes.into())
        };
        let dimensions: Vec<_> = (0..=DIMENSION_COUNT)
            .filter(|&dimension| {
                get_required(dimension) > 0.0 && columns.iter().any(|column| get_capacity(column, dimension) > 0.0)
            })
            .collect();
        let end = columns.len() + dimensions.len();
        let row = |(row_index, &dimension): (usize, &usize)| {
            let share = -1.0 / get_required(dimension);
            let mut row: Vec<_> =
                columns.iter().map(|column| f64::from(get_capacity(column, dimension)) * share).collect();
            row.resize(end + 1, 0.0);
            (row[columns.len() + row_index], row[end]) = (1.0, -1.0);
            row
        };
        let mut rows: Vec<_> = dimensions.iter().enumerate().map(row).collect();
        let mut costs: Vec<_> = columns.iter().map(|column| column.cost).collect();
        costs.resize(end + 1, 0.0);
        let mut basis: Vec<_> = (columns.len()..end).collect();
        for _ in 0..MAX_PIVOTS {
            let infeasible = (0..rows.len()).filter(|&row_index| rows[row_index][end] < -EPSILON);
            let Some(row_index) = infeasible.min_by(|&a, &b| rows[a][end].total_cmp(&rows[b][end])) else { break };
            let ratios =
                (0..end).filter(|&c| rows[row_index][c] < -EPSILON).map(|c| (c, costs[c] / -rows[row_index][c]));
            let Some((entering, _)) = ratios.min_by(|a, b| a.1.total_cmp(&b.1)) else { break };
            let mut pivot = std::mem::take(&mut rows[row_index]);
            let scale = 1.0 / pivot[entering];
            pivot.iter_mut().for_each(|cell| *cell *= scale);
            for row in rows.iter_mut().chain([&mut costs]).filter(|row| !row.is_empty()) {
                let factor = row[entering];
                row.iter_mut().zip(&pivot).for_each(|(cell, pivot)| *cell -= factor * pivot);
            }
            (rows[row_index], basis[row_index]) = (pivot, entering);
        }
        let mix = basis.into_iter().zip(&rows).filter(|(column, _)| *column < columns.len());
        let mut prices = Self { mix: mix.map(|(column, row)| (column, row[end])).collect(), ..Self::default() };
        for (&dimension, price) in dimensions.iter().zip(&costs[columns.len()..]) {
            *prices.per_unit.0.get_mut(dimension).unwrap_or(&mut prices.per_node) =
                (price.max(0.0) / get_required(dimension)) as f32;
        }
        prices
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_types_in_the_mix_price_both_resources() {
        let size = |cpu, memory| ResourceVector([cpu, memory, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
        let column = |cost, cpu, memory| LpColumn { cost, capacity: size(cpu, memory), counts_toward_min_nodes: true };
        let columns = [column(8.0, 2.0, 4.0), column(10.0, 2.0, 8.0), column(30.0, 4.0, 12.0)];
        let prices = DualPrices::new(&columns, size(20.0, 60.0), 0);
        assert_eq!(prices.per_unit, size(3.0, 0.5));
        assert!(prices.mix.iter().all(|&(column, nodes)| column < 2 && (nodes - 5.0).abs() < 1e-6));
    }
}
