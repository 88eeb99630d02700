//! On-demand prices from the Pricing API, and spot prices from EC2.

use std::collections::{BTreeMap, HashMap};
use std::time::SystemTime;

use aws_sdk_pricing::types::{Filter, FilterType};
use serde_json::Value;

use super::{Account, Error};

pub(super) struct SpotPrices {
    /// By type and zone.
    pub prices: HashMap<(String, String), f64>,
    pub zone_ids: BTreeMap<String, String>,
}

impl Account {
    /// Returns `None` if the Pricing API is unavailable: in GovCloud, or if `isolated` is set.
    pub(super) async fn fetch_on_demand_prices(&self, isolated: bool) -> Result<Option<HashMap<String, f64>>, Error> {
        let api_region = match self.region.split('-').collect::<Vec<_>>()[..] {
            _ if isolated => return Ok(None),
            ["us", "gov", ..] => return Ok(None),
            [_, partition, ..] if partition.starts_with("iso") => &self.region,
            ["ap", ..] => "ap-south-1",
            ["cn", ..] => "cn-northwest-1",
            ["eu", ..] => "eu-central-1",
            ["eusc", ..] => "eusc-de-east-1",
            _ => "us-east-1",
        };
        let config =
            aws_sdk_pricing::config::Builder::from(&self.config).region(aws_config::Region::new(api_region.to_owned()));
        let client = aws_sdk_pricing::Client::from_conf(config.build());
        let (metal, shared) = tokio::try_join!(
            self.list_products(&client, "Dedicated", "Compute Instance (bare metal)"),
            self.list_products(&client, "Shared", "Compute Instance")
        )?;
        let prices: HashMap<_, _> = metal.iter().chain(&shared).filter_map(|product| parse_product(product)).collect();
        if prices.is_empty() || shared.is_empty() { Err(Error::incomplete("GetProducts")) } else { Ok(Some(prices)) }
    }

    /// Looser filters would give several rows for a type: reservations, other tenancies, licensed software.
    async fn list_products(
        &self,
        client: &aws_sdk_pricing::Client,
        tenancy: &str,
        family: &str,
    ) -> Result<Vec<String>, Error> {
        let terms = [
            ("regionCode", self.region.as_str()),
            ("operatingSystem", "Linux"),
            ("preInstalledSw", "NA"),
            ("capacitystatus", "Used"),
            ("marketoption", "OnDemand"),
            ("tenancy", tenancy),
            ("productFamily", family),
        ];
        let filter = |(field, value): (&str, &str)| {
            Filter::builder().r#type(FilterType::TermMatch).field(field).value(value).build()
        };
        let filters = terms.into_iter().flat_map(filter).collect();
        let request = client.get_products().service_code("AmazonEC2").set_filters(Some(filters));
        self.caller.call_api("GetProducts", || request.clone().into_paginator().items().send().try_collect()).await
    }

    pub(super) async fn fetch_spot_prices(&self) -> Result<SpotPrices, Error> {
        let request = self.ec2.describe_spot_price_history().start_time(SystemTime::now().into());
        let request = request.product_descriptions("Linux/UNIX").product_descriptions("Linux/UNIX (Amazon VPC)");
        let list = || request.clone().into_paginator().items().send().try_collect();
        let mut rows = self.caller.call_api("DescribeSpotPriceHistory", list).await?;
        rows.sort_by_key(|row| row.timestamp);
        let zone_ids =
            rows.iter().filter_map(|row| row.availability_zone.clone().zip(row.availability_zone_id.clone())).collect();
        let prices = rows.into_iter().filter_map(|row| {
            Some(((row.instance_type?.as_str().to_owned(), row.availability_zone?), parse_price(&row.spot_price?)?))
        });
        let prices: HashMap<_, _> = prices.collect();
        if prices.is_empty() {
            Err(Error::incomplete("DescribeSpotPriceHistory"))
        } else {
            Ok(SpotPrices { prices, zone_ids })
        }
    }
}

fn parse_price(text: &str) -> Option<f64> {
    text.parse().ok().filter(|price: &f64| price.is_finite() && *price > 0.0)
}

/// Returns the instance type and its price, in the partition's only currency.
fn parse_product(product: &str) -> Option<(String, f64)> {
    fn iter_values(map: &Value) -> impl Iterator<Item = &Value> {
        map.as_object().into_iter().flat_map(|map| map.values())
    }
    let product: Value = serde_json::from_str(product).ok()?;
    let dimensions = iter_values(&product["terms"]["OnDemand"]).flat_map(|term| iter_values(&term["priceDimensions"]));
    let price = dimensions
        .flat_map(|dimension| iter_values(&dimension["pricePerUnit"]))
        .find_map(|p| parse_price(p.as_str()?))?;
    Some((product["product"]["attributes"]["instanceType"].as_str()?.into(), price))
}
